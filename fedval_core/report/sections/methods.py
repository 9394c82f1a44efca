"""A draft of a paper's methods. Each sentence is there only if the run did what it says."""

from fedval_core.report.display import listed, plural, sentences, threshold
from fedval_core.report.document import Block, Paragraph
from fedval_core.report.reading import Reading


def methods(reading: Reading) -> list[Block]:
    topics = {
        "Design.": sentences(design(reading), eligibility(reading), outcomes(reading)),
        "Analysis.": sentences(predictions(reading), missing_data(reading), measures(reading)),
        "Subgroups and sites.": sentences(subgroups(reading), heterogeneity(reading)),
        "Updating.": updating(reading),
        "Sample size and software.": sentences(sample_size(reading), software(reading)),
    }
    advice = Paragraph("Written from what this run did. Check it before you use it.", style="note")
    return [advice, *(Paragraph(text, lead) for lead, text in topics.items() if text)]


def design(reading: Reading) -> str:
    result, about = reading.result, reading.study.file.about
    data = "synthetic data" if reading.study.file.synthetic else "data"
    return sentences(
        f"We evaluated {listed(list(reading.in_prose.values()), 12)} on {data} from "
        f"{plural(len(result.sites), 'site')}",
        *(
            f"{label}: {text}"
            for label, text in (
                ("Source", about.data_source),
                ("Setting", about.setting),
                ("Dates", about.dates),
            )
            if text
        ),
        "Each site's records were reduced to sums, and pooled estimates were computed from their "
        "totals" * (len(result.sites) > 1),
        f"Outcomes were counted only in groups of at least {result.min_group} patients"
        * (result.min_group > 1),
    )


def eligibility(reading: Reading) -> str:
    file = reading.study.file
    own = any(each.include for each in reading.study.models.values())
    return sentences(
        f"Eligibility: {file.about.eligibility}" * bool(file.about.eligibility),
        f"Records were included if they met: {'; '.join(file.include)}" * bool(file.include),
        "Only each patient's first such visit to a site was kept" * bool(file.first_visit),
        "Some models had further criteria" * own,
    )


def outcomes(reading: Reading) -> str:
    by_outcome: dict[str, list[str]] = {}
    for name, each in reading.study.models.items():
        by_outcome.setdefault(reading.describe(each.outcome), []).append(reading.in_prose[name])
    recorded = [
        f"“{outcome}”" + f" for {listed(names, 4)}" * (len(by_outcome) > 1)
        for outcome, names in by_outcome.items()
    ]
    described = reading.study.file.about.outcome
    return sentences(
        f"Outcome: {described}" * bool(described), f"The event was recorded as {listed(recorded)}"
    )


def predictions(reading: Reading) -> str:
    models = {reading.in_prose[name]: each.model for name, each in reading.study.models.items()}
    given = [name for name, model in models.items() if model.kind == "predicted"]
    fitted = [
        reading.in_prose[n] for n, each in reading.study.models.items() if each.use.fitted_here
    ]
    return sentences(
        "Scores and risks were computed for each patient from the stated points and coefficients"
        * (len(given) < len(models)),
        f"The sites supplied the risks of {listed(given)}" * bool(given),
        *(
            f"{name} differs from the published model: {'; '.join(model.file.modified)}"
            for name, model in models.items()
            if model.file.modified
        ),
        f"Performance is apparent for {listed(fitted)}, fitted to these patients" * bool(fitted),
    )


def missing_data(reading: Reading) -> str:
    settings = reading.study.file.imputation
    normal = [
        f"For {reading.in_prose[name]}, unmeasured values were taken as normal "
        f"({', '.join(each.model.file.assume_normal)})"
        for name, each in reading.study.models.items()
        if each.model.file.assume_normal
    ]
    if settings is None or not reading.imputed:
        text = "Each model was evaluated in the patients whose outcome and score were known"
        return sentences(text, *normal)
    auxiliary = [reading.label(name) for name in settings.auxiliary]
    across = [reading.label(name) for name in settings.across_sites]
    return sentences(
        f"Missing predictors were imputed {settings.sets} times within each site by chained "
        f"equations ({plural(settings.sweeps, 'sweep')}, predictive mean matching with 5 donors), "
        "with the outcome among the predictors",
        f"Auxiliary variables were: {listed(auxiliary, 20)}" * bool(auxiliary),
        f"For sites that never measured it, a regression pooled over the other sites was specified "
        f"for: {listed(across, 20)}" * bool(across),
        "Outcomes were not imputed. Estimates were pooled by Rubin's rules with Barnard-Rubin "
        "degrees of freedom, and likelihood-ratio tests by the D3 method. Complete cases served as "
        "a sensitivity analysis, and for the curves and belts",
        *normal,
    )


def measures(reading: Reading) -> str:
    file, has = reading.study.file, reading.has
    calibration = [
        text
        for measure, text in (
            ("oe_ratio", "the ratio of observed to expected events (O/E)"),
            ("citl", "calibration-in-the-large"),
            ("slope", "the calibration slope"),
            ("miscalibration", "a likelihood-ratio test"),
            ("ici", "a restricted cubic spline with the integrated calibration index"),
            ("giviti", "the GiViTI test with its belt"),
        )
        if has(measure)
    ]
    continuous = any(each.model.kind != "points" for each in reading.study.models.values())
    at = listed([threshold(each) for each in reading.study.thresholds], 12)
    curves = any(reading.value(model, "events") for model in reading.with_risks)
    horizon = file.survival.horizon if file.survival else 0
    return sentences(
        "Discrimination was measured by the area under the ROC curve (AUC) with DeLong's variance"
        * has("auc"),
        "For continuous risks it was computed from narrow bins" * (has("auc") and continuous),
        "Models were compared by paired DeLong tests on their common patients"
        * has("auc_difference"),
        f"Calibration was assessed by {listed(calibration)}" * bool(calibration),
        (
            "Overall fit was measured by the Brier score"
            + ", its scaled form, and Cox-Snell and Nagelkerke R² without refitting"
            * has("scaled_brier")
        )
        * has("brier"),
        "Decision curves gave net benefit against treating all or no patients" * curves,
        f"It was tabulated at thresholds of {at}" * (curves and has("net_benefit")),
        f"Survival to day {horizon} was estimated by Kaplan-Meier in each risk group"
        * has("survival"),
        "Groups were compared by the log-rank test" * has("logrank"),
        "Intervals are 95%" * (has("auc") or has("brier")),
    )


def subgroups(reading: Reading) -> str:
    names = list(reading.study.subgroups)
    return sentences(
        f"Performance was examined within the levels of {listed(names, 20)}" * bool(names),
        "Calibration was compared between levels by Wald tests"
        * reading.has("calibration_difference"),
    )


def heterogeneity(reading: Reading) -> str:
    return sentences(
        "Site-level estimates (AUC on the logit scale, O/E on the log scale) were combined by "
        "random-effects meta-analysis, with REML, Hartung-Knapp intervals and I²"
        * reading.has("tau2", "meta"),
        "Prediction intervals describe a new site" * reading.has("prediction_interval"),
        "Each site's need for its own intercept was tested against the pooled recalibration, with "
        "the Holm-Šidák adjustment" * reading.has("own_intercept"),
    )


def updating(reading: Reading) -> str:
    made = {update.method for update in reading.result.updates}
    kinds = [
        text
        for method, text in (
            ("intercept", "a new intercept"),
            ("recalibration", "logistic recalibration"),
            ("refit", "refitting all coefficients where the study asked for it"),
        )
        if method in made
    ]
    return sentences(
        f"Models were updated by {listed(kinds)}" * bool(kinds),
        "A closed test at the 5% level chose between the versions" * reading.has("closed_test"),
        "The recalibration was validated by leaving out one site at a time"
        * reading.has("n", "held_out"),
        "For scores without published risks, risks were fitted by logistic regression on the "
        "points" * ("development" in made),
        "Markers were added beside a free intercept, with the model's logit as an offset, and "
        "tested by likelihood ratio" * reading.has("extension"),
        "Performance of an updated model on the patients that it was fitted to is reported as "
        "apparent" * bool(made),
    )


def sample_size(reading: Reading) -> str:
    text = (
        "The cohort's size was compared, after the fact, with Riley's criteria for external "
        "validation."
    )
    return text * reading.has("sample_size")


def software(reading: Reading) -> str:
    return f"The analysis used fedval, with the study file of SHA-256 {reading.study.digest}."
