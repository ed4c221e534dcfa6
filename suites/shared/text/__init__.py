"""Texts and chats to give a tokenizer, and the results that are expected of it."""
