"""What `--help` says: each setting's meaning, and the notes below each command's options."""

SETTINGS = {
    "model": "a Hugging Face causal model (default: built in)",
    "prompts": "a file of prompts; see `dataproto prompts --help`",
    "validation_prompts": "by default a tenth of the distinct prompts, if there are 20; up to 128",
    "prompt_key": "the prompt's column, column.field or list.0; may be repeated (default: prompt)",
    "chat": "show a text prompt as a user's message, through the chat template",
    "reward": "f(prompt, response, row), or as in verl or TRL",
    "algorithm": "PPO trains a critic, and GRPO compares the responses to one prompt",
    "seed": "decides the order of the prompts, and the samples",
    "steps": "the step to stop at",
    "batch_size": "responses in a step",
    "group_size": "responses to each prompt, for GRPO",
    "response_tokens": "the longest response",
    "temperature": "divides the logits, for sampling, scoring and validation alike",
    "max_prompt_tokens": "the longest prompt (default: what fits the model)",
    "skip_overlong": "leave out longer prompts, which are otherwise refused",
    "ahead": "batches that are generated while the actor trains, at most 64",
    "max_staleness": "above ahead, quick prompts overtake slow ones (default: ahead)",
    "filter_groups": "replace each GRPO group whose rewards are all equal",
    "filter_key": "an extra of the reward for --filter-groups to compare, such as acc",
    "lr": "Adam's learning rate for the actor",
    "critic_lr": "Adam's learning rate for the critic",
    "epochs": "updates on each batch",
    "clip": "bounds the probability ratio against the weights that wrote the response",
    "value_clip": "bounds the change of the critic's value",
    "kl_coef": "the weight of the KL to the reference in the actor's loss",
    "entropy_coef": "the weight of the entropy in the actor's loss",
    "gamma": "the discount of GAE, for PPO",
    "lam": "the lambda of GAE, for PPO",
    "max_grad_norm": "bounds the gradient's norm",
    "backend": "local runs in this process, with one actor and one critic",
    "workers": "ranks of each role; a slow reward that is not async needs more",
    "gpus": "for each worker with a model, at most 1; NCCL needs over 0.5 with several workers",
    "micro_batch_size": "rows in one forward pass; it changes memory, and not results",
    "timeout": "seconds that a call to a role may take",
    "max_restarts": "recoveries from a dead or hung worker",
    "reward_timeout": "seconds that the reward may take for one response; not on the local backend",
    "reward_retries": "more tries for a response whose reward fails",
    "reward_fallback": "the score when no try is left (default: stop the run)",
    "log_every": "steps between lines of the log; the last step is always logged",
    "validate_every": "steps between validations; 0 holds no prompt out",
    "patience": "stop after more validations than this without a new best",
    "checkpoint_every": "steps between checkpoints; a new best and the last step get one too",
    "tensorboard": "also log to TensorBoard, with the extra `tensorboard`",
    "wandb_project": "also log to this W&B project, with the extra `wandb`",
}

TRAINING = """\
checks:
  A model is refused if its log-probabilities token by token, in one pass and
  with padding differ by more than 0.02 on average, as RWKV's do. It would be
  trained on other probabilities than it was sampled with.
  Scores within 1e-6 count as equal, so that rounding errors are not learned.
  Three steps in a row with no advantage get a notice.

generating ahead:
  Validation is sampled with the actor's newest weights. A checkpoint waits for
  the rollouts under way, so frequent ones take back some of the gain.
  With --filter-groups, or --max-staleness above --ahead, each prompt has calls
  of its own, which is slower and gives other samples for the same seed.
  A rejected group still counts in the reward's metrics, as a fallback score
  does. Twenty batches' worth of rejections in a row end the run.

resuming:
  The last and the best checkpoint are kept. None is written while a rollout
  that was made ahead has failed. With other --workers a resumed run agrees up
  to rounding. With --max-staleness above --ahead its numbers may differ, but
  no prompt is skipped or repeated. W&B keeps what it was first sent for a step.
  Refused: other rows, another starting model, a setting that affects what is
  learned, or a damaged checkpoint. Files may have moved.
  A notice: other tokens for the same rows, another reward function, lost lines
  of a log, a lost best checkpoint, or Parquet rows in a run of version 1.

temporary files:
  A run that fails may leave a file dataproto-ID, and a copy of the reward's
  file, in the temporary folder.
"""

PROMPT_FILES = """\
files:
  .jsonl .json  objects or bare strings, one a line or in an array
  .csv .tsv     the lines under a header, split at , ; | or tab, as text
  .txt          one prompt a line, or a table with tabs
  .gz           any of those, compressed
  .parquet      needs the extra `parquet`; null fields of a struct are dropped

  Text may be UTF-8, -16 or -32. Empty rows, a title above the header and the
  case of a column's name make no difference. A file that could be read in two
  ways is refused, and so is a Markdown fence around the rows.
  The whole file is held in memory. A row may have 16 million characters and 64
  levels of nesting. A file may expand to 500 MB or 100 times its size.

keys:
  The values of several keys are joined by a blank line, so Alpaca needs
  --prompt-key instruction --prompt-key input. If a JSON file has its rows in a
  list beside other keys, name the list first: --prompt-key examples.input.

what the model sees:
  Text is shown as it is, after a BOS token if the tokenizer uses one. Messages
  go through the chat template with the row's tools, or with no template are
  joined one a line. The model continues a last message of the assistant's.
  Images, video and audio are refused. Anything that the model is not shown, and
  a likely mistake such as an unknown role, gets a notice.
"""

RUN_FOLDER = """\
the run's folder, version 3:
  run.json                the version and the settings
  metrics.jsonl           one object for each logged step
  samples.jsonl           a few responses for each, with their text extras; a
                          failed reward has `fallback` and `reward/failure`
  checkpoints/step-N/
    state.json            the version, step, best step, samples, accumulator and
                          tracker; the logs' lengths; fingerprints of prompts,
                          tokens, reward and model; a SHA-256 of each file
    actor, critic         weights and optimizer
    stream                the rollouts that were made ahead
  trace.json              the first 2 * ahead + 3 steps since the last start
  tensorboard, wandb      the files of those loggers
  wandb.json              the W&B run's id, and the last step that it was sent
  report.html             this report, which needs no network and runs no script

  Versions 1 and 2 resume too, with the defaults of the settings that they lack.
  Their next checkpoint has version 3, which an older release cannot read.

keys of metrics.jsonl:
  reward/mean, std, min, max     over responses
  reward/mean/by/SOURCE          for each data_source, if there are up to 1,000
  reward/KEY                     the mean of a numeric extra
  response/length, tokens/...    a response's tokens: mean, and distribution
  actor/loss, kl, clipped,       means over response tokens; the actor's loss
  critic/loss, response/entropy  includes its KL and entropy terms
  actor/grad_norm, critic/...    the gradient's norm before it is clipped
  advantages/nonzero             the share of tokens that have an advantage
  tokens, .../total, per_second  prompt and response tokens, without padding
  staleness/mean, max            over the responses that were trained on
  stream/rejected                the groups that --filter-groups replaced
  queue/retries, fallbacks       the reward's further tries and fallback scores
  time/step, stream/wait         a step's seconds without validation and
                                 checkpoint, and its wait for rollouts
  time/PHASE, lag/PHASE,         seconds of the slowest worker, from the fastest
  rank_time/PHASE/RANK           to the slowest, and of each; an async reward
                                 whose calls overlap has none
  val/..., val/best_step         over all held-out rows; the best step has the
                                 highest val/reward/mean
"""
