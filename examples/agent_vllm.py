"""agent.py with vLLM as its generator. Install `vllm` yourself: it is no dependency.

    python examples/agent_vllm.py runs/vllm --model HuggingFaceTB/SmolLM2-135M-Instruct --lr 1e-5

An engine's numbers depend on which requests it batches together, so a run does not repeat exactly.
This has been run on a CPU build of vLLM 0.32 only (`--gpus 0`), and never on a GPU. That build
fails if it splits a seeded prompt, so give it a `max_num_batched_tokens` that holds a whole batch.
"""

import json
import tempfile
import uuid

from agent import parser, start, train
from safetensors.torch import save_file
from vllm import AsyncEngineArgs, SamplingParams
from vllm.inputs import tokens_input
from vllm.v1.engine.async_llm import AsyncLLM

from controller import Dispatch, Worker, register

DEFAULTS = {
    # The model's own sampling defaults, such as a top_p, would not be the learner's policy.
    "generation_config": "vllm",
    # In a placement group vLLM would pick its Ray executor, which refuses a bundle of two GPUs.
    "distributed_executor_backend": "mp",
}


class VllmGenerator(Worker):
    """One replica. If its engine's process dies, its `load` raises, and so it is replaced.

    Until then other replicas take its requests. With none, the run raises and has to be resumed.
    """

    def __init__(self, model, **settings):
        arguments = AsyncEngineArgs(model, **(DEFAULTS | settings))
        self.engine = AsyncLLM.from_engine_args(arguments)

    @register(Dispatch.queue(slots=64, retries=2))
    async def generate(self, tokens, seed, max_tokens, stop):
        """The tokens of a reply, and the log-probability of each.

        Cancelling the call cancels this coroutine, and `AsyncLLM.generate` then aborts its request.
        """
        prompt, request_id = tokens_input(tokens), uuid.uuid4().hex
        sampling = SamplingParams(
            seed=seed, max_tokens=max_tokens, stop=stop, logprobs=0, detokenize=bool(stop)
        )
        async for output in self.engine.generate(prompt, sampling, request_id):
            [reply] = output.outputs
        log_probs = [top[token].logprob for token, top in zip(reply.token_ids, reply.logprobs)]
        return list(reply.token_ids), log_probs

    @register(Dispatch.ONE_TO_ALL, replay=True)
    async def load(self, weights):
        """The tensors reach the engine's process as files, so this one never holds them all."""
        with tempfile.TemporaryDirectory() as folder:
            for name, tensor in weights.items():
                save_file({name: tensor}, f"{folder}/{name}.safetensors")
            await self.engine.pause_generation(mode="wait", clear_cache=True)  # of the old weights
            await self.engine.collective_rpc("reload_weights", kwargs={"weights_path": folder})
            await self.engine.resume_generation()


if __name__ == "__main__":
    parser.add_argument(
        "--gpus", type=float, default=1, help="for each generator, which is split over them"
    )
    parser.add_argument("--engine", type=json.loads, default={}, help="AsyncEngineArgs, as JSON")
    options = parser.parse_args()
    settings = {"tensor_parallel_size": max(int(options.gpus), 1)} | options.engine
    with start(options, VllmGenerator, gpus=options.gpus, kwargs=settings) as groups:
        for metrics in train(*groups, options):
            print(json.dumps(metrics), flush=True)
