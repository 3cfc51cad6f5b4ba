"""The mathematics of XLM and XLM-R: encoder, objectives, loss, step, tokenizers and the Hugging Face formats."""
