import pytest
import transformers

from tests.train.helpers import finished


@pytest.fixture(scope="session")
def pretrained(small_job):
    """The folder of a tiny run of that recipe."""
    return lambda recipe: (
        finished(small_job(f"pretrained-{recipe}", f"recipe={recipe}", "train.patience=0"))[0].folder.name
    )


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    """A tiny model of a kind that is not ours."""
    folder, letters = tmp_path_factory.mktemp("bert"), "abcdefghijklmnopqrstuvwxyzM"
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{c}" for c in letters)]
    transformers.BertTokenizer({piece: i for i, piece in enumerate(pieces)}, do_lower_case=False).save_pretrained(
        folder
    )
    transformers.set_seed(0)
    shape = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 64}
    transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=len(pieces), **shape)).save_pretrained(folder)
    return str(folder)
