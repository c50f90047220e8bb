"""A folder's sampling settings as a generation config. See ``transformers/llm/engine/src/sampler.cpp``."""

from typing import Any, TypeVar

from transformers import GenerationConfig

from .folder import Folder

T = TypeVar("T")

_MIXED = ["topK", "tfs", "typical", "topP", "min_p", "temperature"]
_KNOWN = {"greedy", "minp", "penalty", "temperature", "tfs", "topk", "topp", "typical"}


def generation_config(folder: Folder, stops: list[int], **token_ids: int | None) -> GenerationConfig:
    def setting(key: str, old: str, default: T) -> T:
        return folder.get(key, folder.get(old, default))

    kind = folder.get("sampler_type", "mixed")
    steps = folder.get("mixed_samplers", _MIXED) if kind == "mixed" else [kind]
    if kind == "penalty":
        steps.append(folder.get("penalty_sampler", "greedy"))
    named = {str(step).replace("_", "").lower() for step in steps}
    if not named <= _KNOWN:
        key = "mixed_samplers" if kind == "mixed" else "sampler_type"
        raise folder.bad_setting(key, f"names a sampler that is not one of {', '.join(sorted(_KNOWN))}")
    options: dict[str, Any] = {"max_new_tokens": max(folder.get("max_new_tokens", 512), 0) or None}
    if "penalty" in named and (penalty := setting("repetition_penalty", "penalty", 1.0)) > 1:
        options["repetition_penalty"] = penalty
    temperature = folder.get("temperature", 1.0)
    options["do_sample"] = "greedy" not in named and temperature > 0
    if options["do_sample"]:
        options["temperature"] = temperature
        options["top_k"] = max(setting("top_k", "topK", 40), 0) if "topk" in named else 0
        for step, key, value in (
            ("topp", "top_p", setting("top_p", "topP", 0.9)),
            ("minp", "min_p", setting("min_p", "minP", 0.1)),
            ("typical", "typical_p", folder.get("typical", 1.0)),
        ):
            if step in named and 0 < value < 1:
                options[key] = value
    return GenerationConfig(eos_token_id=stops or None, **token_ids, **options)
