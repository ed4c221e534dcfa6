"""Test inputs for tokenizers (texts, id lists and chats), and the expected results."""
