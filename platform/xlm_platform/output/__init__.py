"""Text for people: messages, progress and spreadsheets."""
