"""Prints what jaxops does in a training step."""

from jaxops.explain import Report


def print_ops(report: Report) -> None:
    for fusion in report.fused:
        print(f"fused into {fusion.op}: {fusion.calls} a step")
    for row in report.kernels:
        print(f"{row.op}: {row.calls} a step on {row.implementation}{row.why and f' ({row.why})'}")
