"""A small model of a job's memory and time. Run it for the tables in docs/scaling.md."""

from dataclasses import dataclass

GIB = 2**30
GPU_BYTES, USABLE = 80e9, 0.9
TRAIN_FLOPS, READ_BYTES = 0.35 * 989e12, 0.6 * 3.35e12  # assumed shares of an H100's dense bfloat16 rate and bandwidth


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    inner: int
    kv_width: int
    vocabulary: int
    tied: bool = False

    @property
    def layer(self) -> int:
        return self.width * (2 * self.width + 2 * self.kv_width + 3 * self.inner)

    @property
    def embeddings(self) -> int:
        return self.vocabulary * self.width * (1 if self.tied else 2)

    @property
    def parameters(self) -> int:
        return self.layers * self.layer + self.embeddings

    @property
    def cache_bytes(self) -> int:
        return 2 * self.layers * self.kv_width * 2


MODELS = {
    "1.5B": Shape(28, 1536, 8960, 256, 151936, tied=True),  # Qwen2.5
    "8B": Shape(32, 4096, 14336, 1024, 128256),  # Llama 3.1
    "70B": Shape(80, 8192, 28672, 1024, 128256),
}


def trainer_bytes(shape: Shape, gpus: int, *, lora: bool = False, recompute: bool = True, tokens: int = 8192) -> float:
    """On each GPU. A trained parameter takes 16 bytes (weight, gradient, two moments), and a frozen one 2."""
    sharded = shape.parameters * (2 if lora else 16) / gpus
    gathered = (
        (2 * shape.layer + shape.embeddings) * (2 if lora else 8) if gpus > 1 else 0 if lora else 2 * shape.parameters
    )
    one_layer = 2 * tokens * (12 * shape.width + 3 * shape.inner)
    activations = shape.layers * 2 * tokens * shape.width + 2 * one_layer if recompute else shape.layers * one_layer
    return sharded + gathered + activations + 12 * 2**28  # the last is a chunk of logits


def fewest_gpus(shape: Shape, *, lora: bool) -> int:
    return next(
        gpus for gpus in (1 << n for n in range(10)) if trainer_bytes(shape, gpus, lora=lora) < USABLE * GPU_BYTES
    )


def replica_gpus(shape: Shape) -> int:
    """The fewest that leave at least half of their memory for vLLM's cache."""
    return next(gpus for gpus in (1, 2, 4, 8) if 2 * shape.parameters < gpus * USABLE * GPU_BYTES / 2)


def gpu_seconds(shape: Shape, prompts: int, group: int, prompt_tokens: int, answer_tokens: int) -> tuple[float, float]:
    """To generate and to train on one step. Decoding is bound by memory: 64 answers share each read of the weights."""
    written, computed = prompts * group * answer_tokens, prompts * (prompt_tokens + group * answer_tokens)
    read = 2 * shape.parameters / 64 + (prompt_tokens + answer_tokens / 2) * shape.cache_bytes
    return written * read / READ_BYTES, 8 * shape.parameters * computed / TRAIN_FLOPS


def step_seconds(generate: float, train: float, staleness: int) -> float:
    return max(generate, train) if staleness else generate + train


def best_split(
    gpus: int, generate: float, train: float, least: int = 1, per_replica: int = 1
) -> tuple[int, int, float]:
    """GPUs for the trainer, GPUs for generation, and the seconds of an asynchronous step."""
    splits = ((gpus - serving, serving) for serving in range(per_replica, gpus - least + 1, per_replica))
    return min(((t, g, step_seconds(generate / g, train / t, 1)) for t, g in splits), key=lambda split: split[2])


def tables() -> list[str]:
    memory = ["| Model | Full training | LoRA | One vLLM replica | vLLM's cache for 1,000 tokens |", "| --- " * 5 + "|"]
    split = [
        "| Model | GPUs | Answer tokens | Trainer + generation | Asynchronous step | Synchronous step |",
        "| --- " * 6 + "|",
    ]
    for (name, shape), gpus in zip(MODELS.items(), (8, 16, 128), strict=True):
        fits = [(fewest_gpus(shape, lora=lora), lora) for lora in (False, True)]
        cells = [f"{count} × {trainer_bytes(shape, count, lora=lora) / GIB:.0f} GiB" for count, lora in fits]
        serving = f"{replica_gpus(shape)} × {2 * shape.parameters / replica_gpus(shape) / GIB:.0f} GiB of weights"
        memory.append(f"| {name} | {' | '.join(cells)} | {serving} | {1000 * shape.cache_bytes / 2**20:.0f} MiB |")
        for answer in (512, 4096):
            generate, train = gpu_seconds(shape, 128, 8, 256, answer)
            t, g, seconds = best_split(gpus, generate, train, fits[0][0], replica_gpus(shape))
            waiting = step_seconds(generate / g, train / t, 0)
            split.append(f"| {name} | {gpus} | {answer} | {t} + {g} | {seconds:.0f} s | {waiting:.0f} s |")
    return ["\n".join(memory), "\n".join(split)]


if __name__ == "__main__":
    print(*tables(), sep="\n\n")
