"""`dflash-gguf validate`."""

from typing import Any

import click

from ..formats.errors import DFlashError
from ..formats.hub.model_ref import NO_DRAFT
from .options import threads_option
from .progress import progress_bar
from .terminal import print_json

EXIT_FINDINGS = 1


def _explain(ctx: click.Context, _: click.Parameter, code: str | None) -> None:
    if code is not None:
        from ..validate.manual import explain
        from ..validate.rules import find_rules

        click.echo("\n\n".join(map(explain, find_rules(code))))
        ctx.exit()


@click.command("validate", short_help="Check drafts against a target and the engines.")
@click.argument("draft", nargs=-1, metavar="DRAFT...")
@click.option(
    "-md", "--draft", "flagged", multiple=True, metavar="MODEL", help="Another way to give a DRAFT."
)
@click.option("-m", "--target", metavar="MODEL", help="Check the draft against this target.")
@click.option(
    "--engine",
    multiple=True,
    metavar="NAME",
    callback=lambda _ctx, _param, lists: [name for names in lists for name in names.split(",")],
    help="Fail if this engine refuses the draft: llama.cpp, ik, buun, lucebox or "
    "dflash-gguf. Repeatable.",
)
@click.option(
    "--source", metavar="CHECKPOINT", help="Compare every setting and weight with this checkpoint."
)
@click.option("--probe", is_flag=True, help="Run the pair, and look for a wrong setting.")
@click.option(
    "--min-tokens-per-round",
    type=float,
    metavar="X",
    help="Fail if --probe measures fewer tokens a round.",
)
@threads_option
@click.option(
    "--select", multiple=True, metavar="RULES", help="Report only these rules, such as F001,P."
)
@click.option("--ignore", multiple=True, metavar="RULES", help="Do not report these rules.")
@click.option("--strict", is_flag=True, help="Fail on warnings too.")
@click.option("--header-only", is_flag=True, help="Read no weights.")
@click.option(
    "-c",
    "--context",
    type=click.IntRange(1),
    metavar="N",
    help="Tokens of context for the memory estimate.  [default: 4096]",
)
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@click.option("--markdown", is_flag=True, help="Print a model card's table of the files.")
@click.option(
    "--explain",
    metavar="CODE",
    is_eager=True,
    expose_value=False,
    callback=_explain,
    help="Describe a rule and exit.",
)
@click.pass_context
def command(
    ctx: click.Context,
    /,
    draft: tuple[str, ...],
    flagged: tuple[str, ...],
    target: str | None,
    as_json: bool,
    markdown: bool,
    **flags: Any,
) -> None:
    """Say whether each DRAFT will work, in which engines, and if not, why.

    DRAFT is a GGUF. With --target, either may also be a checkpoint, and DRAFT a small model or an
    MTP or EAGLE-3 head. A model with an MTP head inside it is its own target.
    Of a GGUF on Hugging Face only the header is fetched, unless a checkpoint or --probe needs more.
    With --probe, each DRAFT is compared with the first. The exit status is 1 if an error is found.
    """
    from ..runtime.validation import ValidationOptions, implied_target, validate_drafts
    from .card import model_card
    from .models import named_pair
    from .probe_report import show_comparison
    from .report import show_briefly, show_outcome, show_report

    if as_json and markdown:
        raise DFlashError("--markdown", "it is given with --json", "Choose one.")
    if not (drafts := [*draft, *flagged]):
        raise click.UsageError("Missing argument 'DRAFT'.")
    options = ValidationOptions(**flags)
    if target is None and (implied := implied_target(drafts, target, options.source)):
        target = str(implied)
    options.check(target)  # A wrong flag should cost no download.
    given_target = target
    if target and not options.header_only:
        pairs = [named_pair(target, name) for name in drafts]
        for name, (_, found) in zip(drafts, pairs, strict=True):
            if found == NO_DRAFT:
                raise DFlashError(name, "that leaves no draft to check", "Give a draft's file.")
        target, drafts = str(pairs[0][0]), [str(name) for _, name in pairs]
    with progress_bar("Probing") as progress:
        reports, comparison = validate_drafts(drafts, target, options, progress)
    named, audited = list(zip(drafts, reports, strict=True)), options.source is not None
    if markdown:
        click.echo(model_card(named, target, given_target, options.engine, comparison))
    elif as_json and len(reports) == 1:
        print_json(reports[0].to_dict())
    elif as_json:
        print_json(
            {
                "ok": all(report.ok for report in reports),
                "drafts": [{"draft": name} | report.to_dict() for name, report in named],
                "comparison": comparison and comparison.to_dict(),
            }
        )
    elif len(reports) == 1:
        show_report(reports[0], drafts[0], audited=audited)
    else:
        for name, report in named:
            show_briefly(report, name)
        if comparison:
            show_comparison(comparison)
        show_outcome(reports, audited=audited)
    ctx.exit(0 if all(report.ok for report in reports) else EXIT_FINDINGS)
