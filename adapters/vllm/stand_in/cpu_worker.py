"""A model worker with which vLLM's CUDA wheel serves a tiny model on a CPU. The interface is private.

transformers computes the logits, and the pick is greedy. The cache's slots hold ids in place of keys and
values, so the model sees whatever the scheduler's blocks point to, right or wrong.
"""

from typing import Any

import torch
from transformers import AutoModelForCausalLM
from vllm.v1 import kv_cache_interface
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

SLOTS = 65_536


class Worker(WorkerBase):  # type: ignore[misc]
    def load_model(self, **_: Any) -> None:
        self.model = AutoModelForCausalLM.from_pretrained(self.model_config.model, dtype=torch.float32)
        self.slots: dict[int, int] = {}
        # By request: its ids so far, its blocks, and the slots that this step reads.
        self.ids: dict[str, list[int]] = {}
        self.blocks: dict[str, list[int]] = {}
        self.reading: dict[str, list[int]] = {}

    def execute_model(self, step: Any) -> Any:
        for name in step.finished_req_ids:
            self.ids.pop(name, None)
            self.blocks.pop(name, None)
        running = step.scheduled_cached_reqs
        computed = dict(zip(running.req_ids, running.num_computed_tokens, strict=True))
        for name, added in zip(running.req_ids, running.new_block_ids, strict=True):
            resumed = name in getattr(running, "resumed_req_ids", ())  # 0.36 sends those as new ones
            kept = [] if resumed else self.blocks[name]
            self.blocks[name] = kept + (added[0] if added else [])
        for new in step.scheduled_new_reqs:
            self.ids[new.req_id] = list(new.prefill_token_ids or new.prompt_token_ids)
            self.blocks[new.req_id], computed[new.req_id] = list(new.block_ids[0]), new.num_computed_tokens

        size, self.reading = self.cache_config.block_size, {}
        for name, count in step.num_scheduled_tokens.items():
            start = computed[name]
            slots = [self.blocks[name][at // size] * size + at % size for at in range(start + count)]
            self.slots.update(zip(slots[start:], self.ids[name][start:], strict=False))
            self.reading[name] = slots
        return None if self.reading else self.output([])  # None asks for sample_tokens

    def sample_tokens(self, grammar: Any) -> Any:
        sampled: list[list[int]] = []
        for name, slots in self.reading.items():
            in_prompt = len(slots) < len(self.ids[name])
            sampled.append([] if in_prompt else [self.pick([self.slots.get(slot, 0) for slot in slots])])
            self.ids[name] += sampled[-1]
        return self.output(sampled)

    def output(self, sampled: list[list[int]]) -> Any:
        places = {name: at for at, name in enumerate(self.reading)}
        more = {"req_id_to_index": places} if "req_id_to_index" in ModelRunnerOutput.__annotations__ else {}
        return ModelRunnerOutput(req_ids=list(places), sampled_token_ids=sampled, **more)

    def pick(self, ids: list[int]) -> int:
        with torch.inference_mode():
            return int(self.model(torch.tensor([ids]), use_cache=False, logits_to_keep=1).logits.argmax())

    def layer_of(self, spec: Any) -> Any:
        return spec(block_size=self.cache_config.block_size, num_kv_heads=1, head_size=1, dtype=torch.float32)

    def get_kv_cache_spec(self) -> dict[str, Any]:
        return {"layers.0": self.layer_of(kv_cache_interface.FullAttentionSpec)}

    def get_kv_cache_layer_configs(self) -> dict[str, Any]:
        """What 0.36 asks for in place of the above."""
        from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

        return {
            "layers.0": FullAttentionManager.layer_config(self.layer_of(kv_cache_interface.AttentionSpec))
        }

    def determine_available_memory(self) -> int:
        return SLOTS * 8  # a key and a value of 4 bytes each

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def compile_or_warm_up_model(self) -> Any:
        return CompilationTimes(0, 0)

    def nothing(self, *_: Any) -> None:
        pass

    init_device = initialize_from_config = reset_encoder_cache = nothing
