"""Tokenizing each distinct word once, against tokenizing each text whole."""

from itertools import accumulate

import numpy as np
import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from basinscope.model.batch_tokenization import tokenize_batch

LLAMA_3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
PIECES = [*"aab  \n'1é猫.", " the", " a", "e\u0301", "'ll", "<|end|>", "🙂", " " * 40, "1234567", "ab" * 20]
PIECES += ["\xa0", "\t", "\0", "\u3000", "> <", "?", "▁", "<s>", "<mask>"]


def draw_text(rng, piece_count):
    return "".join(rng.choice(PIECES, piece_count))


def train_tokenizer(kind):
    tokenizer = Tokenizer(models.BPE())
    if kind in ("sentencepiece", "cross-word"):
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        if kind == "sentencepiece":  # as in Gemma's vocabulary, only ">" merges with a following space
            tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex("(?<![>▁])▁"), "merged_with_next")
    elif kind == "metaspace":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    elif kind == "llama3":
        split = pre_tokenizers.Split(Regex(LLAMA_3_PATTERN), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    else:
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.NFC(), pre_tokenizers.ByteLevel(kind == "spaced")
        tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    rng = np.random.default_rng(0)
    trainer = trainers.BpeTrainer(vocab_size=300, special_tokens=["<|end|>"], show_progress=False)
    tokenizer.train_from_iterator([draw_text(rng, 20) for _ in range(200)], trainer)
    tokenizer.add_tokens([AddedToken("<s>", rstrip=True), AddedToken("<mask>", lstrip=True)])
    if kind == "sentencepiece":
        tokenizer.pre_tokenizer = None
    return tokenizer


class CountingTokenizer:
    def __init__(self, tokenizer):
        self.tokenizer, self.character_count = tokenizer, 0

    def __getattr__(self, name):
        return getattr(self.tokenizer, name)

    def encode_batch(self, texts, **options):
        self.character_count += sum(map(len, texts))
        return self.tokenizer.encode_batch(texts, **options)


def assert_equals_whole_texts(tokenizer, texts):
    """Return the fraction of the characters that were tokenized."""
    counting = CountingTokenizer(tokenizer)
    actual = tokenize_batch(counting, texts, False)
    for (ids, ends), expected in zip(actual, tokenizer.encode_batch(texts, add_special_tokens=False), strict=True):
        expected_ends = list(accumulate((end for _, end in expected.offsets), max))
        assert (ids, ends.tolist(), ends.dtype) == (expected.ids, expected_ends, np.int32)
    return counting.character_count / sum(map(len, texts))


@pytest.mark.parametrize("kind", ["neox", "spaced", "llama3", "sentencepiece", "metaspace", "cross-word"])
def test_words_are_tokenized_once_with_the_same_result(kind):
    tokenizer, rng = train_tokenizer(kind), np.random.default_rng(1)
    prefix = "a the 1 猫  é. \n a'll " * 8
    texts = [prefix * rng.integers(2) + draw_text(rng, rng.integers(8)) for _ in range(2_000)]
    fraction = assert_equals_whole_texts(tokenizer, texts)
    assert fraction < 0.4 or kind == "cross-word"


def test_an_added_token_of_two_words_stays_one_token():
    tokenizer, texts = train_tokenizer("neox"), ["a the " * 20] * 500
    texts[1] = "a 1 1"
    assert assert_equals_whole_texts(tokenizer, texts) < 0.1
    tokenizer.add_tokens(["1 1"])
    assert_equals_whole_texts(tokenizer, texts)


def test_a_normalizer_that_spans_words_is_detected():
    tokenizer = train_tokenizer("neox")
    tokenizer.normalizer = normalizers.Replace("1 1", "a")
    assert_equals_whole_texts(tokenizer, ["the 1 1 " * 20] * 500)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "EleutherAI/pythia-160m", "HuggingFaceTB/SmolLM2-135M"])
def test_real_tokenizers_on_real_prompts(name, data):
    tokenizer, rng = Tokenizer.from_pretrained(name), np.random.default_rng(0)
    texts = [draw_text(rng, rng.integers(12)) for _ in range(2_000)]
    for file_name in "banking77_train.csv", "gsm8k_test.jsonl", "wikipedia_sentences.txt":
        texts += (data / file_name).read_text().splitlines()[:3_000]
    assert assert_equals_whole_texts(tokenizer, texts) < 0.5
