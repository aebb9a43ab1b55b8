"""A tokenizer that needs no download: a token a byte, and special tokens for a template's marks."""

import re

import tokenizers
import transformers

_MARKS = re.compile(r"<[|｜][\w▁]+[|｜]>|<\w+_of_turn>|\[/?INST\]")  # noqa: RUF001


def save_tokenizer(folder, template):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens(sorted(set(_MARKS.findall(template))))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    tokenizer.save_pretrained(folder)
    return tokenizer
