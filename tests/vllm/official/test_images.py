"""Qwen3.5 as it is published: the multimodal class, whose processors need torchvision."""

import torch
import transformers
from evicting_engine import asking, chosen, prompt
from PIL import Image
from tiny_engines import SIZES, VOCABULARY, check_replayed, steps
from tiny_families import _enliven, own_sizes
from tokenizers import Tokenizer, models

NEW = 16
MARKS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
IMAGE, VIDEO, START, END = range(VOCABULARY - len(MARKS), VOCABULARY)


def checkpoint(folder):
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
    rope |= {"mrope_section": [3, 3, 2], "mrope_interleaved": True}
    vision = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2}
    config = transformers.Qwen3_5Config(
        text_config=SIZES | own_sizes("qwen3_5_text", SIZES) | {"rope_parameters": rope},
        vision_config=vision | {"out_hidden_size": 128, "num_position_embeddings": 16},
        image_token_id=IMAGE,
        video_token_id=VIDEO,
        vision_start_token_id=START,
        vision_end_token_id=END,
    )
    torch.manual_seed(0)
    model = transformers.Qwen3_5ForConditionalGeneration(config).eval().requires_grad_(False)
    for name, weight in model.state_dict().items():
        _enliven("qwen3_5_text", name, weight)
    words = {word: i for i, word in enumerate([f"w{i}" for i in range(IMAGE)] + MARKS)}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.WordLevel(words, "w0")), additional_special_tokens=MARKS
    )
    size = {"shortest_edge": 1024, "longest_edge": 16384}
    images = transformers.Qwen2VLImageProcessor(size=size, patch_size=16)
    videos = transformers.Qwen3VLVideoProcessor(size=size)
    model.save_pretrained(folder)
    transformers.Qwen3VLProcessor(images, tokenizer, videos).save_pretrained(folder)
    return model, images


def test_qwen3_5_with_text_and_an_image(forked, tmp_path):
    @forked
    def _():
        from vllm import LLM

        model, process = checkpoint(tmp_path)
        sizes = {"max_model_len": 256, "max_num_seqs": 8, "num_gpu_blocks_override": 128}
        llm = LLM(str(tmp_path), dtype="float32", **sizes)
        image = Image.fromarray(torch.randint(256, (64, 96, 3), dtype=torch.uint8).numpy())
        shown = {"multi_modal_data": {"image": image}}
        asked = [{"prompt_token_ids": [token % IMAGE for token in prompt(87)]}]
        asked += [{"prompt_token_ids": [5, 6, START, IMAGE, END, 7, 8], **shown}]
        sampling = asking(NEW, logit_bias=dict.fromkeys((IMAGE, VIDEO, START, END), -100))
        for result in llm.generate(asked, sampling, use_tqdm=False):
            made = list(result.outputs[0].token_ids)
            ids, more = torch.tensor([[*result.prompt_token_ids, *made]]), {}
            if IMAGE in ids:
                more = dict(process([image], return_tensors="pt"))
                more["mm_token_type_ids"] = (ids == IMAGE).int()
            rows = model(ids, **more).logits[0, -NEW - 1 : -1].log_softmax(-1)
            assert (chosen(result.outputs[0]) - rows[range(NEW), made]).abs().max() < 1e-4
        check_replayed(steps(llm))
