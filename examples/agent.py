"""A small Llama learns, by GRPO, to find a number that a sandbox hides.

    python examples/agent.py runs/agent  # The same command resumes a run that was stopped.

It has three guesses at a number from 0 to 6, and is told "Higher" or "Lower" after each. A policy
that ignores these hints wins at most 3 games in 7. The agent that plays knows only OpenAI's client.
It needs the extra `chat`, and `pip install openai`.
"""

import argparse
import functools
import json
import ssl
import tempfile
from contextlib import contextmanager
from pathlib import Path

import openai
import tokenizers
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard

from controller import Checkpoints, Dispatch, Stream, Worker, WorkerGroup, register, session
from controller.chat import PADDING, Chat, Gateway
from dataproto import DataProto, MetricAccumulator

NUMBERS, GUESSES = 7, 3
GROUP = 8  # games with one secret, which GRPO compares
BATCH = NUMBERS * GROUP
EPOCHS = 3  # optimizer steps on each batch
TLS = ssl.create_default_context()  # Each client would otherwise load the certificates anew.


async def agent(client, hint, try_guess):
    """Written with no thought of training. `try_guess` gives the next hint, or None at the end."""
    messages = []
    while hint is not None:
        messages.append({"role": "user", "content": hint})
        answer = await client.chat.completions.create(model="policy", messages=messages)
        guess = answer.choices[0].message.content
        messages.append({"role": "assistant", "content": guess})
        hint = await try_guess(guess.strip())


def make_llama(folder, seed):
    """Save a model with random weights, and a tokenizer of the game's words."""
    words = [*map(str, range(NUMBERS)), "Guess:", "Higher:", "Lower:"]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: token for token, word in enumerate(words)})
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=template
    )
    tokenizer.save_pretrained(folder)
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(words),
        eos_token_id=None,
        num_hidden_layers=2,
        initializer_range=0.1,
        **shape,
    )
    torch.manual_seed(seed)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


class Sandbox(Worker):
    def __init__(self):
        self.games = {}  # Many sessions share a worker, so its state has a key.

    @register(Dispatch.queue())
    def open(self, game, secret):
        self.games[game] = secret, []
        return "Guess:"

    @register(Dispatch.queue())
    def step(self, game, guess):
        """What the player is told next, or None at the end of the game."""
        secret, guesses = self.games[game]
        guesses.append(guess)
        if guess == str(secret) or len(guesses) == GUESSES:
            return None
        if not guess.isdecimal():
            return "Guess:"
        return "Higher:" if int(guess) < secret else "Lower:"

    @register(Dispatch.queue())
    def release(self, game):
        """Forget the game, and return its reward."""
        secret, guesses = self.games.pop(game)
        return float(str(secret) in guesses)


class Generator(Worker):
    def __init__(self, model):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="float32")

    @register(Dispatch.queue(retries=2))
    @torch.no_grad()
    def generate(self, tokens, seed, max_tokens, stop):
        """The tokens of a reply, and the log-probability of each. The chat cuts it at `stop`."""
        reply, log_probs, draws = [], [], torch.Generator().manual_seed(seed)
        for _ in range(max_tokens):
            scores = self.model(torch.tensor([tokens + reply])).logits[0, -1].log_softmax(-1)
            reply.append(torch.multinomial(scores.exp(), 1, generator=draws).item())
            log_probs.append(scores[reply[-1]].item())
            if reply[-1] == self.model.config.eos_token_id:
                break
        return reply, log_probs

    @register(Dispatch.ONE_TO_ALL, replay=True)
    def load(self, weights):
        weights.load_into(self.model)


class Learner(Worker):
    def __init__(self, model, lr, meeting_place):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="float32")
        if self.world_size > 1:
            dist.init_process_group(
                "gloo", meeting_place, rank=self.rank, world_size=self.world_size
            )
            mesh = dist.init_device_mesh("cpu", (self.world_size,))
            for module in (*self.model.model.layers, self.model):
                fully_shard(module, mesh=mesh)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr)

    @register(Dispatch.DP_COMPUTE_PROTO, totals=["loss_mask"])
    def update(self, data):
        """One step on the clipped objective, as a mean over the policy's tokens on all ranks."""
        rows, out = data.batch, DataProto(metrics=data.metrics)
        mask, advantage = rows["loss_mask"][:, 1:], rows["advantage"][:, None]
        scores = self.model(rows["tokens"][:, :-1]).logits.log_softmax(-1)
        log_probs = scores.gather(-1, rows["tokens"][:, 1:, None])[..., 0]
        ratio = (log_probs - rows["log_probs"][:, 1:]).exp()
        losses = -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
        loss = losses[mask].sum() / data.total("loss_mask")
        (loss * self.world_size).backward()  # FSDP takes the mean over ranks, not the sum.
        self.optimizer.step()
        self.optimizer.zero_grad()
        out.metrics.add("loss", losses, mask=mask)
        return out

    @register(Dispatch.WEIGHTS)
    def weights(self):
        return self.model.state_dict()  # this rank's shards

    @register(Dispatch.STATE)
    def state(self):
        return {"model": self.model, "optimizer": self.optimizer}


def client_of(endpoint):
    http = openai.DefaultAsyncHttpxClient(verify=TLS)
    return openai.AsyncOpenAI(base_url=endpoint.url, api_key=endpoint.key, http_client=http)


async def play(gateway, generators, sandboxes, tokenizer, seed, game):
    """One episode, in which each reply is one token."""
    with session(generators, stateful=False) as generator, session(sandboxes) as sandbox:
        chat = Chat(tokenizer, generator.generate.submit, seed=f"{seed} {game}", max_tokens=1)
        hint = await sandbox.open.submit(game, secret=game // GROUP % NUMBERS)
        try:
            async with gateway.serve(chat) as endpoint, client_of(endpoint) as client:
                await agent(client, hint, functools.partial(sandbox.step.submit, game))
        finally:
            reward = await sandbox.release.submit(game)
    rows = chat.rows(reward=reward)
    rows.metrics.add("reward", reward)
    return rows


def add_advantages(batch):
    """Each game counts once, however many rows it has. Each GROUP of games has one secret."""
    games, game_of_row = batch.batch["unit"].unique(return_inverse=True)
    reward = torch.zeros(len(games)).scatter(0, game_of_row, batch.batch["reward"]).view(-1, GROUP)
    advantage = (reward - reward.mean(1, keepdim=True)) / (reward.std(1, keepdim=True) + 1e-6)
    batch.batch["advantage"] = advantage.flatten()[game_of_row]


def train(generators, learner, episode, options):
    """Yields each step's metrics. The next batch is played while this one is learned from."""

    def sync():
        return generators.load.submit(learner.weights.submit())  # after the games under way

    interval = MetricAccumulator()
    with Stream(lambda n: n, episode, BATCH, sync=sync, pad_values=PADDING, retries=2) as stream:
        checkpoints = Checkpoints(options.run, learner=learner.state, stream=stream)
        for step in range(checkpoints.resume() + 1, options.steps + 1):
            batch = next(stream).get()
            add_advantages(batch)
            for _ in range(EPOCHS):
                interval.add(learner.update(batch).metrics)
            yield {"step": step, **interval.flush()}
            if step % options.save_every == 0:
                checkpoints.save(step)


@contextmanager
def start(options, generator=Generator, **settings):
    """The learner's ranks meet through a file. On several nodes, give them "env://" and --model."""
    group = functools.partial(WorkerGroup, backend=options.backend)
    with tempfile.TemporaryDirectory() as scratch:
        model = options.model or make_llama(scratch, options.seed)
        tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        meeting_place = Path(scratch, "store").as_uri()
        copies = {"size": 1, "replicas": options.generators}  # Each fails alone.
        with (
            group(generator, **copies, args=[model], **settings) as generators,
            group(Sandbox, 2) as sandboxes,
            group(Learner, options.learners, args=[model, options.lr, meeting_place]) as learner,
            Gateway() as gateway,
        ):
            episode = functools.partial(
                play, gateway, generators, sandboxes, tokenizer, options.seed
            )
            yield generators, learner, episode


parser = argparse.ArgumentParser()
parser.add_argument("run", help="a folder for checkpoints")
parser.add_argument("--model", help="a chat model with Llama's layout, in place of the small one")
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--save-every", type=int, default=10)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--lr", type=float, default=5e-4)
parser.add_argument("--generators", type=int, default=1)
parser.add_argument("--learners", type=int, default=2)
parser.add_argument("--backend", default="ray", help='"local" needs --learners 1')

if __name__ == "__main__":
    options = parser.parse_args()
    with start(options) as groups:
        for metrics in train(*groups, options):
            print(json.dumps(metrics), flush=True)
