"""A job that starts 20 sub-jobs under one budget, takes what has come in time, and stops the rest.

    python examples/research.py [QUESTION] [--patience SECONDS] [--tokens LIMIT]

Two of the subjects never yield anything. With --tokens 2000 the whole tree pauses, and the time stands still, until you
run the command that it prints. Kill it at any point and run it again with the same question.
"""

import argparse
import asyncio

from database import database_url

from postbus import Agent, Budget, Bus, Context, Message, handler

SUBJECTS = [f"subject {n}" for n in range(20)]


class Study(Message):
    question: str
    subjects: list[str]
    patience: float


class Dig(Message):
    subject: str


async def model(ctx: Context, prompt: str) -> str:
    """Stands for a model call."""
    await asyncio.sleep(3600 if prompt.endswith("7") else 0.2)
    ctx.spend(tokens=100)
    return f"<{prompt}>"


class Digger(Agent):
    @handler
    async def on_dig(self, message: Dig, ctx: Context) -> str:
        sources = await ctx.step("search", model, ctx, f"Sources on {message.subject}")
        return await ctx.step("read", model, ctx, f"Read {sources}")


class Lead(Agent):
    @handler
    async def on_study(self, message: Study, ctx: Context) -> dict[str, int | str]:
        children = [ctx.start(Dig(subject=subject), to=Digger) for subject in message.subjects]
        joined = await ctx.join(children, returns=str, timeout=message.patience)
        for child in joined.pending:
            await ctx.cancel(child)
        findings = " ".join(joined.results.values())
        summary = await ctx.step("sum up", model, ctx, f"{message.question} {findings}.")
        return {"findings": len(joined.results), "stopped": len(joined.pending), "summary": summary}


async def main(question: str, patience: float, tokens: int) -> None:
    async with Bus(database_url(), agents=[Lead, Digger]) as bus:
        await bus.migrate()
        study = Study(question=question, subjects=SUBJECTS, patience=patience)
        task = await bus.start(study, to=Lead, task_id=question, budget=Budget(tokens=tokens))
        print(f"To raise the budget: postbus budget {task.id!r} --tokens 10000", flush=True)
        await bus.run(until=task)
        if await task.status() == "completed":
            print("{findings} findings; {stopped} sub-jobs were stopped.".format(**await task.result()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("question", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--patience", type=float, default=5, metavar="SECONDS", help="in earnest, ten minutes")
    parser.add_argument("--tokens", type=int, default=10_000, metavar="LIMIT")
    arguments = parser.parse_args()
    asyncio.run(main(arguments.question, arguments.patience, arguments.tokens))
