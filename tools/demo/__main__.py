"""python -m tools.demo train | measure | speculate"""

import argparse
from pathlib import Path
from random import Random

import torch
import transformers

from tools.demo import DEMO
from tools.demo.checkpoint import load_tower, new_model, new_tower, save
from tools.demo.measure import print_acceptance, print_accuracy, print_colours
from tools.demo.mtp import add_to_checkpoint
from tools.demo.tokenizer import train_tokenizer
from tools.demo.train import train, train_mtp, train_sight


def main() -> None:
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("--folder", type=Path, default=DEMO, help="the checkpoint (default: the package's own)")
    common.add_argument("--device", default="cpu", help="cpu or cuda")
    parser = argparse.ArgumentParser(prog="python -m tools.demo")
    commands = parser.add_subparsers(dest="command", required=True)
    training = commands.add_parser("train", parents=[common], help="train a tokenizer and a model from nothing")
    training.add_argument("--seed", type=int, default=0)
    training.add_argument("--steps", type=int, default=6000)
    training.add_argument("--sight-steps", type=int, default=700)
    training.add_argument("--mtp-steps", type=int, default=900)
    training.add_argument("--mtp-only", action="store_true", help="keep the folder's model, and train its MTP layer")
    training.add_argument("--batch-tokens", type=int, default=1536)
    measuring = commands.add_parser("measure", parents=[common], help="print the accuracy on held-out prompts")
    measuring.add_argument("--cases", type=int, default=100, help="for each skill; a tenth as many of the longest")
    speculating = commands.add_parser("speculate", parents=[common], help="print the drafts that the engine accepts")
    speculating.add_argument("--cases", type=int, default=10, help="for each skill")
    arguments = parser.parse_args()

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if arguments.command == "measure":
        print_accuracy(arguments.folder, arguments.cases, arguments.device)
        print_colours(arguments.folder, arguments.cases, arguments.device)
        return
    if arguments.command == "speculate":
        print_acceptance(arguments.folder, arguments.cases, arguments.device)
        return
    torch.set_flush_denormal(True)  # DeltaNet's decays make denormals, which are slow on a CPU
    rng = Random(arguments.seed)
    torch.manual_seed(arguments.seed)
    if not arguments.mtp_only:
        tokenizer = train_tokenizer(rng)
        model = new_model(tokenizer).to(arguments.device)
        train(model, tokenizer, rng, arguments.steps, arguments.batch_tokens)
        tower = new_tower().to(arguments.device)
        train_sight(model, tower, tokenizer, rng, arguments.sight_steps, arguments.batch_tokens)
        save(model, tower, tokenizer, arguments.folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.folder)
    model = transformers.Qwen4ExpForCausalLM.from_pretrained(arguments.folder, dtype=torch.float32).to(arguments.device)
    tower = load_tower(arguments.folder).to(arguments.device)
    mtp = train_mtp(model, tower, tokenizer, rng, arguments.mtp_steps, arguments.batch_tokens)
    add_to_checkpoint(arguments.folder, mtp.bfloat16())


if __name__ == "__main__":
    main()
