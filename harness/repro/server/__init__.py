"""Repro scripts for faults that show over HTTP: start the server, send the requests, print the result."""
