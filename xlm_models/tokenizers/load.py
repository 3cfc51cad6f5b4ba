"""Make a tokenizer from the files that it was stored as."""

from collections.abc import Mapping

from xlm_models.tokenizers import Tokenizer, bpe, unigram


def load_tokenizer(files: Mapping[str, bytes]) -> Tokenizer:
    if unigram.FILE in files:
        return unigram.UnigramTokenizer(files[unigram.FILE])
    return bpe.BpeTokenizer.read(files)
