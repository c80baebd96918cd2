"""Formats test results for the terminal."""

from typing import Any

from setfeat_tf.runtime.text import format_markdown_table


def format_results_table(report: dict[str, Any]) -> str:
    """Formats the result of `EvaluationResult.to_json`, which is what `results.json` holds."""
    rows = [(_format_task(row), _format_metric(row), _format_accuracy(row)) for row in report["results"]]
    title = _format_title(report) + _format_options(report)
    return f"{title}\n{format_markdown_table(('Task', 'Metric', 'Accuracy, %'), rows)}"


def format_comparison_tables(comparison: dict[str, Any]) -> str:
    """Formats the result of `ModelComparison.to_json`."""
    reports = comparison["models"]
    first_report = next(iter(reports.values()))
    has_equal_options = all(report["beyond_paper"] == first_report["beyond_paper"] for report in reports.values())
    differences = {
        (row["model"], row["shots"]): f"{row['difference']:+.2f} +- {row['ci95']:.2f}"
        for row in comparison["differences"]
    }
    rows = []
    for task_rows in zip(*(report["results"] for report in reports.values())):
        for name, row in zip(reports, task_rows):
            label = name if has_equal_options else name + _format_options(reports[name])
            difference = differences.get((name, row["shots"]), "baseline")
            rows.append((_format_task(row), label, _format_metric(row), _format_accuracy(row), difference))
    title = _format_title(first_report) + (_format_options(first_report) if has_equal_options else "")
    lines = [title, format_markdown_table(("Task", "Model", "Metric", "Accuracy, %", "Paired difference"), rows)]
    if comparison["seed_summaries"]:
        lines += ["", "Over training seeds", _format_seed_table(comparison["seed_summaries"], first_report)]
    return "\n".join(lines)


def _format_seed_table(summaries: list[dict[str, Any]], report: dict[str, Any]) -> str:
    tasks = {row["shots"]: _format_task(row) for row in report["results"]}
    rows = [
        (
            tasks[summary["shots"]],
            ", ".join(summary["models"]),
            ", ".join(map(str, summary["seeds"])),
            f"{summary['mean']:.2f}",
            f"{summary['std']:.2f}",
        )
        for summary in summaries
    ]
    return format_markdown_table(("Task", "Models", "Seeds", "Mean, %", "Standard deviation"), rows)


def _format_title(report: dict[str, Any]) -> str:
    return f"{report['split']} classes, {report['episodes']:,} episodes, seed {report['seed']}, 95% intervals"


def _format_options(report: dict[str, Any]) -> str:
    options = ", ".join(f"{name}={value}" for name, value in report["beyond_paper"].items())
    return f"; not the paper's protocol: {options}" if options else ""


def _format_task(row: dict[str, Any]) -> str:
    return f"{row['ways']}-way {row['shots']}-shot"


def _format_metric(row: dict[str, Any]) -> str:
    return f"top_{row['top_m']}" if row["metric"] == "top_m" else row["metric"]


def _format_accuracy(row: dict[str, Any]) -> str:
    return f"{row['accuracy']:.2f} +- {row['ci95']:.2f}"
