"""The commands that take a dataset or a model."""

import json
from typing import Annotated

import typer
from rich.console import Console

from raystereo import api
from raystereo.cli import output
from raystereo.cli.console import EXIT_INVALID_INPUT, PluginOption, open_console
from raystereo.formatting import format_count
from raystereo.storage.paths import resolve_path

app = typer.Typer()

ModelName = Annotated[str, typer.Argument(help="A shipped model, a checkpoint, a study or STUDY/stage1.")]
Data = Annotated[
    str, typer.Argument(help="A dataset with ground truth: a directory in any known layout, or a CSV list.")
]
Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:INDEX. Default: a GPU if there is one.")]


@app.command()
def render(
    out: Annotated[str, typer.Argument(help="A local directory: new, empty, or written by an earlier render.")],
    scenes: Annotated[int, typer.Option(help="The number of scenes.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[rig.KEY=VALUE]...", help="The rig of glass scenes.")
    ] = None,
    glass: Annotated[
        bool, typer.Option("--glass", help="Polarized scenes with glass, instead of opaque scenes.")
    ] = False,
    size: Annotated[str | None, typer.Option(metavar="WxH", help="Default: 160x96.")] = None,
    seed: int = 0,
) -> None:
    """Write simulated scenes as a scene directory of EXR files, with a contact sheet."""
    with open_console() as console:
        from raystereo.scene_export import CONTACT_SHEET_FILE

        api.render(out, scenes, glass, size, seed, overrides or [])
        console.print(f"Wrote {format_count(scenes, 'scene')} to {out}; {CONTACT_SHEET_FILE} shows the first of them.")


@app.command()
def check(
    data: Data,
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="For check.html and check.json. Default: ./NAME-check.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")] = False,
) -> None:
    """Validate a dataset, and write a report with images. Exits with 2 if it has a fault."""
    with open_console() as console:
        from rich.progress import Progress

        # The default is in the working directory, because datasets are often read-only.
        directory, stderr = resolve_path(out or f"{resolve_path(data).stem}-check"), Console(stderr=True)
        with Progress(console=stderr, transient=True, disable=not stderr.is_terminal) as progress:
            task = progress.add_task("Checking", total=None)
            result = api.check(data, directory, lambda done, total: progress.update(task, completed=done, total=total))
        if as_json:
            console.print(json.dumps(result.as_dict()))
        else:
            from raystereo.report.check_page import PAGE_FILE

            output.print_check_result(console, result, directory / PAGE_FILE)
        if result.faults:
            raise typer.Exit(EXIT_INVALID_INPUT)


@app.command()
def evaluate(
    model: ModelName,
    data: Data,
    as_json: Annotated[bool, typer.Option("--json", help="Print the means as one JSON object.")] = False,
    device: Device = None,
    code: PluginOption = None,
) -> None:
    """Score a model, or the baseline `sgbm`, against ground truth."""
    with open_console(code, log_to_stderr=as_json) as console:
        summary, rows = api.evaluate(model, data, device)
        if as_json:
            console.print(json.dumps(summary))
        else:
            output.print_evaluation(console, rows, summary)


@app.command()
def predict(
    model: ModelName,
    left: Annotated[str, typer.Argument(help="The left view (I∥), a directory of them, or a dataset.")],
    out: Annotated[str, typer.Option(metavar="DIR", help="The directory for the results.")],
    right: Annotated[str | None, typer.Argument(help="The right view (I⊥), or a directory of them.")] = None,
    calibration: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATH",
            help="Middlebury, KITTI, OpenCV, ROS, Kalibr or rig.json: a file or a directory; repeat it for several "
            "files. Rectifies a raw pair, and gives depth and a point cloud.",
        ),
    ] = None,
    calibration_unit: Annotated[
        str | None,
        typer.Option(metavar="UNIT", help="Of OpenCV's and ROS's lengths: m, cm, mm, in, or a number of metres."),
    ] = None,
    cameras: Annotated[
        str | None, typer.Option(metavar="LEFT,RIGHT", help="Which of the calibration's cameras took the views.")
    ] = None,
    rectified: Annotated[
        bool, typer.Option("--rectified", help="The views are rectified, though the calibration is of raw cameras.")
    ] = False,
    focal_px: Annotated[
        float | None, typer.Option(help="Of rectified views. With --baseline-m, it replaces --calibration.")
    ] = None,
    baseline_m: Annotated[float | None, typer.Option(help="The distance between the cameras, in metres.")] = None,
    unchecked: Annotated[
        bool, typer.Option("--unchecked", help="Continue even if the views seem swapped, unrelated or not rectified.")
    ] = False,
    max_disparity: Annotated[int | None, typer.Option(help="In pixels. Default: estimated from the pair.")] = None,
    min_confidence: Annotated[float, typer.Option(help="The point cloud omits pixels of lower confidence.")] = 0.5,
    device: Device = None,
    code: PluginOption = None,
) -> None:
    """Estimate disparity, glass and confidence for rectified pairs, or raw ones with their calibration."""
    with open_console(code) as console:
        api.predict(
            model,
            left,
            right,
            out=out,
            calibration=calibration or (),
            calibration_unit=calibration_unit,
            cameras=cameras,
            rectified=rectified,
            focal_px=focal_px,
            baseline_m=baseline_m,
            unchecked=unchecked,
            max_disparity=max_disparity,
            min_confidence=min_confidence,
            device=device,
            progress=lambda directory: console.print(f"Wrote {directory}"),
        )


@app.command()
def export(
    model: ModelName,
    out: Annotated[str, typer.Argument(metavar="OUT.onnx")],
    max_disparity_fraction: Annotated[
        float | None, typer.Option(help="The search range over the image width. Default: 0.6.")
    ] = None,
    code: PluginOption = None,
) -> None:
    """Write a model as ONNX, for any image size, after checking it against PyTorch."""
    with open_console(code) as console:
        difference = api.export(model, out, max_disparity_fraction)
        console.print(f"Wrote {out}; 99% of its test pixels are within {difference:.1g} px of PyTorch's.")
