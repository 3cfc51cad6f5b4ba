"""Models and tokenizers in transformers' formats, read and written without transformers."""
