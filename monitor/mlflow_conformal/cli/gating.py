"""The commands that move an alias."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from mlflow_conformal.cli.flags import Json, Name, with_flags
from mlflow_conformal.cli.output import complain, print_json, print_notes, print_table, progress, say
from mlflow_conformal.errors import InputError
from mlflow_conformal.options.gating import EvidenceOptions, GateOptions, Policy

if TYPE_CHECKING:
    from mlflow_conformal.gating.gate import Decision


@with_flags(GateOptions, Policy, EvidenceOptions, unfilled=Policy)
def gate(
    model_uri: Annotated[str, Argument(help="The candidate, as models:/NAME/VERSION.")],
    data: Annotated[
        str | None, Argument(help="Labelled rows. Without them, the candidate's monitoring history is used.")
    ] = None,
    *,
    markdown: Annotated[
        Path | None, Option(help="Append the decision to this file, as Markdown.", metavar="FILE")
    ] = None,
    json: Json = False,
    **flags: Any,
) -> None:
    """Give a candidate the alias only if it passes. Exits 3 on a refusal, 4 on too little evidence."""
    from mlflow_conformal.gating.gate import gate as run_gate

    if markdown is not None:
        _check_writable(markdown)
    with progress() as show:
        decision = run_gate(model_uri, data, **flags, progress=show)
    if markdown is not None:
        _append(markdown, decision.to_markdown())
    if json:
        print_json(decision.to_dict())
    else:
        print_decision(decision)
    raise typer.Exit(decision.exit_code)


def print_decision(decision: "Decision") -> None:
    from mlflow_conformal.gating.decision import HEADERS, headline, reasons, table

    for paragraph in (headline(decision), *reasons(decision)):
        say(f"{paragraph}\n")
    print_table(HEADERS, table(decision))
    say()
    if decision.incumbent:
        say(f"Incumbent: {decision.incumbent}")
    print_notes(decision.notes)
    if decision.repeated:
        say(f"This decision was already recorded at {decision.decided_at}.")
    if decision.url:
        say(f"Record: {decision.url}")


def rollback(
    name: Name,
    alias: Annotated[str, Option(help="The alias to move.", metavar="NAME")] = "champion",
    reason: Annotated[str | None, Option(help="Why, for the record.", metavar="TEXT")] = None,
    to: Annotated[
        int | None, Option(help="The earlier holder to return to. Safe to repeat.", metavar="VERSION")
    ] = None,
    json: Json = False,
) -> None:
    """Return an alias to its previous holder."""
    from mlflow_conformal.gating.rollback import rollback as run_rollback

    result = run_rollback(name, alias=alias, reason=reason, to=to)
    if json:
        print_json(result.to_dict())
        return
    replaced = f", in place of {result.replaced}" if result.replaced else ""
    say(f"{result.model} holds the alias {result.alias} again{replaced}.")
    print_notes(result.notes)
    say(f"Record: {result.url or result.run_id}")


def _check_writable(path: Path) -> None:
    """Find out before the alias moves, and leave no empty file behind."""
    existed = path.exists() or path.is_symlink()
    try:
        path.open("a").close()
    except OSError as error:
        raise InputError(
            f"--markdown must be a file to write, got {str(path)!r} ({error.strerror})."
        ) from None
    if not existed:
        path.unlink()


def _append(path: Path, text: str) -> None:
    try:
        with path.open("a", encoding="utf-8") as file:
            file.write(f"{text}\n")
    except OSError as error:
        # The decision stands, so the exit code must still be its own.
        complain(f"The summary was not written to {str(path)!r} ({error.strerror}).")
