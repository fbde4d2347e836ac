"""`oneshot predict`, `oneshot explain` and `oneshot proposed`."""

from pathlib import Path
from typing import Annotated, Literal, cast

from typer import Option

import oneshot
from oneshot.cli import options, output

# Typer passes any string, and the Python API validates it.
_GraphMode = Literal["train", "all"] | None


def predict_answers(
    run_path: options.RunPath,
    relation: Annotated[str | None, Option(help="The relation's name or label.")] = None,
    head: options.Head = None,
    tail: options.Tail = None,
    queries: Annotated[
        Path | None, Option(help="A file of head, relation and tail, with ? for the endpoint to predict.")
    ] = None,
    k: Annotated[int, Option("-k", help="How many answers to list for each query.")] = 10,
    include_known: Annotated[bool, Option("--include-known", help="Also list triples of the graph.")] = False,
    candidates: options.Candidates = None,
    explain: Annotated[bool, Option("--explain", help="Add each answer's best path.")] = False,
    extra_triples: options.ExtraTriples = None,
    labels: options.Labels = None,
    graph_mode: options.GraphMode = None,
    output_path: options.TablePath = None,
    as_json: options.AsJson = False,
    device: options.Device = "cpu",
    columns: options.Columns = None,
    header: options.Header = None,
    encoding: options.Encoding = None,
    where: options.Where = None,
) -> None:
    """List the best answers to queries, or score given triples."""
    from oneshot.cli.progress import TerminalReporter

    output.check_result_path(output_path, as_json)
    run = oneshot.load(run_path, device=device)
    with TerminalReporter(show_bars=output_path is not None) as reporter:
        parts = run.stream(
            queries,
            relation=relation,
            head=head,
            tail=tail,
            k=k,
            include_known=include_known,
            candidates=candidates,
            explain=explain,
            facts=extra_triples,
            labels=labels,
            graph=cast(_GraphMode, graph_mode),
            columns=columns,
            header=header,
            encoding=encoding,
            where=where,
            reporter=reporter,
        )
        output.write_result(parts, output_path, as_json=as_json, align_columns=queries is None)


def explain_answers(
    run_path: options.RunPath,
    relation: Annotated[str, Option(help="The relation's name or label.")],
    head: options.Head = None,
    tail: options.Tail = None,
    k: Annotated[int, Option("-k", help="How many answers to explain.")] = 3,
    html: Annotated[Path | None, Option(help="Also draw the paths, in this .html file.")] = None,
    candidates: options.Candidates = None,
    extra_triples: options.ExtraTriples = None,
    labels: options.Labels = None,
    graph_mode: options.GraphMode = None,
    as_json: options.AsJson = False,
    device: options.Device = "cpu",
    columns: options.Columns = None,
    header: options.Header = None,
    encoding: options.Encoding = None,
    where: options.Where = None,
) -> None:
    """Show the paths that support the best answers, or one triple."""
    from oneshot.cli.progress import TerminalReporter

    if html:
        from oneshot.files import expand_path
        from oneshot.report.explanation_html import check_html_path

        check_html_path(expand_path(html))
    run = oneshot.load(run_path, device=device)
    explanations = run.explain(
        relation=relation,
        head=head,
        tail=tail,
        k=k,
        candidates=candidates,
        facts=extra_triples,
        labels=labels,
        graph=cast(_GraphMode, graph_mode),
        columns=columns,
        header=header,
        encoding=encoding,
        where=where,
        html=html,
        reporter=TerminalReporter(show_bars=False),
    )
    if as_json:
        output.print_json([explanation.to_dict() for explanation in explanations])
    else:
        output.print_explanations(explanations)


def list_proposed_triples(
    run_path: options.RunPath, output_path: options.TablePath = None, as_json: options.AsJson = False
) -> None:
    """List the missing triples that a selfhier run proposes."""
    output.check_result_path(output_path, as_json)
    table = oneshot.load(run_path).proposed()
    output.write_result([table], output_path, as_json=as_json, align_columns=True)
