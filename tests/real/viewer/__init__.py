"""The pages in a real Chromium. Any console error, and any request to another host, fails a test."""
