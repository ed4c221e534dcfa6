"""A model worker that lets vLLM's CUDA wheel serve a tiny model on a CPU. It uses a private vLLM interface.

transformers computes the logits, and decoding is greedy within the request's grammar. The cache slots hold
token ids instead of keys and values, so the model sees whatever the scheduler's blocks point to,
whether that is right or wrong.
"""

from typing import Any

import torch
from transformers import AutoModelForCausalLM
from vllm.v1 import kv_cache_interface
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

CACHE_SLOTS = 65_536


class Worker(WorkerBase):  # type: ignore[misc]
    def load_model(self, **_: Any) -> None:
        self.model = AutoModelForCausalLM.from_pretrained(self.model_config.model, dtype=torch.float32)
        self.slots: dict[int, int] = {}
        # For each request: its token ids so far, its cache blocks, and the slots that the current step reads.
        self.ids: dict[str, list[int]] = {}
        self.blocks: dict[str, list[int]] = {}
        self.step_slots: dict[str, list[int]] = {}

    def execute_model(self, step: Any) -> Any:
        for request_id in step.finished_req_ids:
            self.ids.pop(request_id, None)
            self.blocks.pop(request_id, None)
        running = step.scheduled_cached_reqs
        computed = dict(zip(running.req_ids, running.num_computed_tokens, strict=True))
        for request_id, added in zip(running.req_ids, running.new_block_ids, strict=True):
            resumed = request_id in getattr(running, "resumed_req_ids", ())  # 0.36 sends them as new
            kept = [] if resumed else self.blocks[request_id]
            self.blocks[request_id] = kept + (added[0] if added else [])
        for new in step.scheduled_new_reqs:
            self.ids[new.req_id] = list(new.prefill_token_ids or new.prompt_token_ids)
            self.blocks[new.req_id], computed[new.req_id] = list(new.block_ids[0]), new.num_computed_tokens

        size, self.step_slots = self.cache_config.block_size, {}
        for request_id, count in step.num_scheduled_tokens.items():
            start = computed[request_id]
            slots = [self.blocks[request_id][i // size] * size + i % size for i in range(start + count)]
            self.slots.update(zip(slots[start:], self.ids[request_id][start:], strict=False))
            self.step_slots[request_id] = slots
        return None if self.step_slots else self.output([])  # None makes vLLM call sample_tokens

    def sample_tokens(self, grammar: Any) -> Any:
        sampled: list[list[int]] = []
        masks = (
            dict(zip(grammar.structured_output_request_ids, grammar.grammar_bitmask, strict=False))
            if grammar
            else {}
        )
        for request_id, slots in self.step_slots.items():
            in_prompt = len(slots) < len(self.ids[request_id])
            sampled.append(
                []
                if in_prompt
                else [self.greedy_token([self.slots.get(slot, 0) for slot in slots], masks.get(request_id))]
            )
            self.ids[request_id] += sampled[-1]
        return self.output(sampled)

    def output(self, sampled: list[list[int]]) -> Any:
        indexes = {request_id: index for index, request_id in enumerate(self.step_slots)}
        extra = {"req_id_to_index": indexes} if "req_id_to_index" in ModelRunnerOutput.__annotations__ else {}
        return ModelRunnerOutput(req_ids=list(indexes), sampled_token_ids=sampled, **extra)

    def greedy_token(self, ids: list[int], bitmask: Any) -> int:
        """A grammar's bitmask has one bit for each token, set if that token is allowed."""
        with torch.inference_mode():
            logits = self.model(torch.tensor([ids]), use_cache=False, logits_to_keep=1).logits.flatten()
            if bitmask is not None:
                allowed = (torch.as_tensor(bitmask)[:, None] >> torch.arange(32)) & 1
                logits = logits.masked_fill(allowed.flatten()[: len(logits)] == 0, -torch.inf)
            return int(logits.argmax())

    def layer_spec(self, spec: Any) -> Any:
        return spec(block_size=self.cache_config.block_size, num_kv_heads=1, head_size=1, dtype=torch.float32)

    def get_kv_cache_spec(self) -> dict[str, Any]:
        return {"layers.0": self.layer_spec(kv_cache_interface.FullAttentionSpec)}

    def get_kv_cache_layer_configs(self) -> dict[str, Any]:
        """vLLM 0.36 calls this instead of get_kv_cache_spec."""
        from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

        return {
            "layers.0": FullAttentionManager.layer_config(self.layer_spec(kv_cache_interface.AttentionSpec))
        }

    def determine_available_memory(self) -> int:
        return CACHE_SLOTS * 8  # a key and a value of 4 bytes each

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def compile_or_warm_up_model(self) -> Any:
        return CompilationTimes(0, 0)

    def do_nothing(self, *_: Any) -> None:
        pass

    init_device = initialize_from_config = reset_encoder_cache = do_nothing
