"""`fedval sample-size`: the patients needed to validate or develop a model."""

from collections.abc import Callable
from typing import Any

import click

# The distribution's mean risk may be this many times the event rate, or a part of it, unremarked.
TOLERATED_RATIO = 1.25

_event_rate = click.option(
    "--event-rate",
    type=float,
    required=True,
    help="Share of patients with the outcome, such as 0.11.",
)


def _width(measure: str, default: float, of: str) -> Callable[..., Any]:
    text = f"Width of the 95% interval of {of}."
    return click.option(f"--{measure}-width", default=default, show_default=True, help=text)


@click.group()
def command() -> None:
    """Patients needed to validate or develop a model, by Riley's criteria."""


@command.command()
@_event_rate
@click.option("--auc", type=float, required=True, help="The AUC (C statistic) expected.")
@click.option("--normal", type=(float, float), metavar="MEAN SD", help="A normal linear predictor.")
@click.option("--beta", type=(float, float), metavar="A B", help="Risks with a beta distribution.")
@click.option("--oe-ratio", default=1.0, show_default=True, help="The O/E ratio expected.")
@click.option("--threshold", type=float, help="A decision threshold, for net benefit.")
@click.option("--sensitivity", type=float, help="At the threshold; else from the distribution.")
@click.option("--specificity", type=float, help="At the threshold; else from the distribution.")
@_width("oe", 0.2, "the O/E ratio")
@_width("slope", 0.2, "the calibration slope")
@_width("auc", 0.1, "the AUC")
@_width("net-benefit", 0.2, "standardised net benefit")
def validation(
    normal: tuple[float, float] | None, beta: tuple[float, float] | None, **given: Any
) -> None:
    """Patients needed to measure a model's performance precisely.

    Without --normal or --beta, the risks are those of a calibrated model with that AUC.
    """
    from fedval_core.statistics import sample_size

    event_rate = given["event_rate"]
    if normal and beta:
        raise click.UsageError("Give --normal or --beta, not both.")
    if normal:
        points, weights = sample_size.normal_logit(*normal)
    elif beta:
        points, weights = sample_size.beta_risk(*beta)
    else:
        points, weights = sample_size.binormal_logit(event_rate=event_rate, auc=given["auc"])
    size = sample_size.validation_size(logit_points=points, logit_weights=weights, **given)
    criteria = {
        f"O/E ratio, interval width {given['oe_width']:g}": size.oe_ratio,
        f"Calibration slope, interval width {given['slope_width']:g}": size.slope,
        f"AUC, interval width {given['auc_width']:g}": size.auc,
    }
    if size.net_benefit is not None:
        benefit = f"Standardised net benefit, interval width {given['net_benefit_width']:g}"
        criteria[benefit] = size.net_benefit
    _print(criteria, size.patients, size.events)
    if not 1 / TOLERATED_RATIO <= size.implied_event_rate / event_rate <= TOLERATED_RATIO:
        click.echo(
            f"Warning: the distribution's mean risk is {size.implied_event_rate:.3g}, far from the "
            f"event rate of {event_rate:g}. The slope's criterion takes these risks to be the true "
            "ones, so check both, or leave the distribution out.",
            err=True,
        )


@command.command()
@click.option("--parameters", type=int, required=True, help="Candidate coefficients, no intercept.")
@_event_rate
@click.option("--auc", type=float, help="The AUC (C statistic) expected.")
@click.option("--r2", type=float, help="The Cox-Snell R² expected, in place of --auc.")
def development(parameters: int, event_rate: float, auc: float | None, r2: float | None) -> None:
    """Patients needed to fit a logistic model with little overfitting."""
    from fedval_core.statistics import sample_size

    size = sample_size.development_size(
        parameters=parameters, event_rate=event_rate, auc=auc, r2=r2
    )
    criteria = {
        f"Shrinkage factor of {sample_size.SHRINKAGE:g} or more": size.shrinkage,
        f"Optimism in Nagelkerke's R² of {sample_size.OPTIMISM:g} or less": size.optimism,
        f"Overall risk to within {sample_size.RISK_MARGIN:g}": size.overall_risk,
    }
    _print(criteria, size.patients, size.events)
    click.echo(
        f"That is {size.events / parameters:.1f} events for each parameter, "
        f"at a Cox-Snell R² of {size.r2:.4g}."
    )


def _print(criteria: dict[str, int], patients: int, events: int) -> None:
    width = max(map(len, criteria))
    click.secho(f"{'Criterion':<{width}}  {'Patients':>10}", bold=True)
    for criterion, needed in criteria.items():
        click.echo(f"{criterion:<{width}}  {needed:>10,}")
    click.echo(f"\nAt least {patients:,} patients, with {events:,} events, are needed.")
