"""What may come of any input: success, or a refusal that is harmless to show. Anything else is raised."""

import json

import lorabake
from support.command import run

MERGED = "merged"


def merge(model, adapter, output, **options):
    try:
        report = lorabake.apply_lora(model, adapter, output, threads=1, **options)
    except lorabake.LorabakeError as refusal:
        return _checked(refusal, output)
    json.dumps(report.to_dict())
    assert output.exists() != report.dry_run
    return MERGED


def _checked(refusal, output):
    assert refusal.message.isprintable()
    assert not output.exists()
    return refusal.code


def command(*arguments):
    outcome = run(*arguments)
    assert (outcome.out + outcome.err).replace("\n", "").isprintable()
    return f"exit {outcome.status}"
