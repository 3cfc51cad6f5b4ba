"""The mathematics of XLM-R: encoder, objective, loss, optimizer step, tokenizer and the Hugging Face formats."""
