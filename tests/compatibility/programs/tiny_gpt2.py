"""Saves a tiny model and its tokenizer in the folder `tiny`, for the fine-tuning example."""

from tokenizers.pre_tokenizers import ByteLevel
from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

vocabulary = {token: n for n, token in enumerate(["<|endoftext|>", *sorted(ByteLevel.alphabet())])}
GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained("tiny")
sizes = {"vocab_size": len(vocabulary), "n_positions": 16, "n_embd": 16, "n_layer": 1, "n_head": 2}
GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).save_pretrained("tiny")
