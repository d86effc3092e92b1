"""Tokenizing a shared prefix once, against tokenizing each text whole."""

import numpy as np
import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from basinscope.model.formatting import tokenize_batch

LLAMA_3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
PIECES = [*"aab  \n'1é猫.", " the", " a", "e\u0301", "'ll", "<|end|>", "🙂", " " * 40, "1234567", "ab" * 20]


def draw_text(rng, piece_count):
    return "".join(rng.choice(PIECES, piece_count))


def train_tokenizer(kind):
    tokenizer = Tokenizer(models.BPE())
    if kind == "sentencepiece":  # with no pre-tokenizer, merges cross spaces
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    elif kind == "llama3":
        split = pre_tokenizers.Split(Regex(LLAMA_3_PATTERN), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    else:
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.NFC(), pre_tokenizers.ByteLevel(kind == "spaced")
        tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    rng = np.random.default_rng(0)
    trainer = trainers.BpeTrainer(vocab_size=300, special_tokens=["<|end|>"], show_progress=False)
    tokenizer.train_from_iterator([draw_text(rng, 20) for _ in range(200)], trainer)
    return tokenizer


class CountingTokenizer:
    def __init__(self, tokenizer):
        self.tokenizer, self.character_count = tokenizer, 0

    def __getattr__(self, name):
        return getattr(self.tokenizer, name)

    def encode_batch(self, texts, **options):
        self.character_count += sum(map(len, texts))
        return self.tokenizer.encode_batch(texts, **options)


@pytest.mark.parametrize("kind", ["neox", "spaced", "llama3", "sentencepiece"])
def test_a_shared_prefix_is_tokenized_once_with_the_same_result(kind):
    tokenizer, rng, total_characters = CountingTokenizer(train_tokenizer(kind)), np.random.default_rng(1), 0
    for _ in range(60):
        prefix = draw_text(rng, 150)
        texts = [prefix + draw_text(rng, rng.integers(5)) for _ in range(8)]
        total_characters += sum(map(len, texts))
        for text, (ids, ends) in zip(texts, tokenize_batch(tokenizer, texts, False), strict=True):
            expected = tokenizer.encode(text, add_special_tokens=False)
            assert (ids, ends.tolist(), ends.dtype) == (expected.ids, [end for _, end in expected.offsets], np.int32)
    assert tokenizer.character_count < 0.6 * total_characters
