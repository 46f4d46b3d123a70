"""Small random models. All have heads of 16, so that they share compiled kernels."""

import torch
from tiny_families import build, own_sizes

import flagops

GREEDY = {
    "do_sample": False,
    "max_new_tokens": 12,
    "return_dict_in_generate": True,
    "output_logits": True,
}


def tiny(model_type, device="cpu", **changes):
    settings = {
        "vocab_size": 96,
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 256,
        "initializer_range": 0.2,  # large enough for attention, and so positions, to matter
        "pad_token_id": 0,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    if model_type != "gpt_neox":
        settings |= {"num_key_value_heads": 2, "head_dim": 16}
    is_plain = not own_sizes(model_type, settings)  # stored files name such models' weights
    return build(model_type, settings, changes, is_plain=is_plain).to(device)


def batch(lengths, device="cpu", seed=1):
    """Left-padded random prompts."""
    width = max(lengths)
    ids = torch.randint(1, 96, (len(lengths), width), generator=torch.Generator().manual_seed(seed))
    mask = (torch.arange(width) >= width - torch.tensor(lengths)[:, None]).long()
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.to(device)}


def close(actual, wanted):
    torch.testing.assert_close(actual, wanted, atol=1e-4, rtol=1e-4)


def same_generation(actual, wanted):
    assert actual.sequences.tolist() == wanted.sequences.tolist()
    close(torch.stack(actual.logits), torch.stack(wanted.logits))


def attention_calls():
    return flagops.status()["paged_attention"].calls
