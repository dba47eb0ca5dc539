"""All that touches torch and transformers. Everything here blocks, importing it included."""

import atexit
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers

from actors.models.template import ChatTemplate
from protocol.errors import ModelError
from protocol.json_data import safe_text

if TYPE_CHECKING:
    from actors.models.local import Row, Sampling

_generating = threading.Lock()
"""One batch at a time, even if a cancelled one has yet to reach its next token."""

# A daemon thread that is inside torch when the interpreter ends aborts the process.
atexit.register(_generating.acquire, timeout=60)


class Checkpoint:
    """A network with its tokenizer. The network may be a trainer's, so it is left as it was found."""

    @classmethod
    def load(cls, source: str, device: str | None) -> "Checkpoint":
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        model, loading = transformers.AutoModelForCausalLM.from_pretrained(
            source, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
        if missing := loading["missing_keys"]:  # transformers would fill these with noise and go on.
            raise ModelError(f"it lacks {len(missing)} of its weights, such as {min(missing)}")
        return cls(model.to(device or best_device()).eval(), tokenizer, _version(source))

    def __init__(self, model: Any, tokenizer: Any, version: str | None) -> None:
        self._model, self._tokenizer, self._device = model, tokenizer, model.device
        self.version = version

        ends = model.generation_config.eos_token_id
        self._ends = {*(ends if isinstance(ends, list) else [ends]), self._tokenizer.eos_token_id} - {None}
        pad = self._tokenizer.pad_token_id
        self._pad = min(self._ends, default=0) if pad is None else pad
        self.window: int = (
            getattr(model.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize
        )
        self.template = ChatTemplate(tokenizer)

    def generate(self, rows: "list[Row]") -> list[str]:
        """One left-padded call. Gives each row's text, and leaves its tokens in the row."""
        width = max(len(row.prompt) for row in rows)
        ids = [[self._pad] * (width - len(row.prompt)) + row.prompt for row in rows]
        mask = [[0] * (width - len(row.prompt)) + [1] * len(row.prompt) for row in rows]
        sampler = _Sampler(rows, self._ends, self._meets_stop)
        with _generating, self._plain_generation(), torch.inference_mode():
            if any(row.wanted for row in rows):
                self._model.generate(
                    input_ids=torch.tensor(ids, device=self._device),
                    attention_mask=torch.tensor(mask, device=self._device),
                    max_new_tokens=rows[0].sampling.max_tokens,
                    logits_processor=transformers.LogitsProcessorList([sampler.choose]),
                    stopping_criteria=transformers.StoppingCriteriaList([sampler.finished]),
                )
        for row in rows:
            row.tokens = [self._tokenizer.decode([token]) for token in row.token_ids]
        decode = self.template.decode
        return [decode(row.completion().spoken, row.stop, skip_special_tokens=True) for row in rows]

    def _meets_stop(self, row: "Row") -> bool:
        # A token is at least a byte. One more is read because decoding may drop a leading space.
        longest = max(len(safe_text(stop).encode()) for stop in row.stop)
        tail = self._tokenizer.decode(row.token_ids[-longest - 1 :])
        return any(stop in tail for stop in row.stop)

    @contextmanager
    def _plain_generation(self) -> Iterator[None]:
        """The checkpoint's own penalties would bend the scores before they are sampled and recorded."""
        own = self._model.generation_config
        self._model.generation_config = transformers.GenerationConfig(pad_token_id=self._pad, use_cache=True)
        try:
            yield
        finally:
            self._model.generation_config = own


def _version(source: str) -> str:
    """A Hub checkpoint's commit, which names its folder in the cache, or when a directory's was saved."""
    config = Path(transformers.utils.cached_file(source, "config.json", local_files_only=True))
    if not Path(source).is_dir():
        return f"{source}@{config.parent.name}"
    files = [config, *config.parent.glob("*.safetensors"), *config.parent.glob("*.bin")]
    saved = datetime.fromtimestamp(max(file.stat().st_mtime for file in files), UTC)
    return f"{source}@{saved:%Y-%m-%dT%H:%M:%SZ}"


def best_device() -> str:
    return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"


class _Sampler:
    """Draws each row's tokens from its own generator, so that a reply does not depend on its neighbours.

    `generate` runs greedily, on scores in which only the drawn token is left.
    """

    def __init__(self, rows: "list[Row]", ends: set[int], meets_stop: "Callable[[Row], bool]") -> None:
        self._rows, self._ends, self._meets_stop = rows, ends, meets_stop
        self._generators = [torch.Generator().manual_seed(row.seed) for row in rows]

    def choose(self, _ids: Any, scores: Any) -> Any:
        logprobs = scores.float().log_softmax(-1).cpu()
        chosen = [0] * len(self._rows)
        for index, row in enumerate(self._rows):
            if row.wanted and not row.is_finished:
                token = chosen[index] = draw(logprobs[index], row.sampling, self._generators[index])
                row.token_ids.append(token)
                row.logprobs.append(float(logprobs[index, token]))
                row.ended_itself = token in self._ends or token in row.stop_ids
                row.met_stop = bool(row.stop) and self._meets_stop(row)
        only = torch.tensor(chosen, device=scores.device)[:, None]
        return torch.full_like(scores, -torch.inf).scatter_(1, only, 0.0)

    def finished(self, ids: Any, _scores: Any, **_: Any) -> Any:
        return torch.tensor([row.is_finished or not row.wanted for row in self._rows], device=ids.device)


def draw(logprobs: Any, sampling: "Sampling", generator: Any) -> int:
    if sampling.temperature < 1e-5:  # Dividing by less could overflow, and would come to the same.
        return int(logprobs.argmax())
    chances = (logprobs / sampling.temperature).softmax(-1)
    if sampling.top_k or sampling.top_p < 1:
        best, order = chances.topk(min(sampling.top_k or len(chances), len(chances)))
        kept = 1 + int((best.cumsum(0)[:-1] < sampling.top_p * best.sum()).sum())
        chances = torch.zeros_like(chances).scatter_(0, order[:kept], best[:kept])
    return int(torch.multinomial(chances, 1, generator=generator))
