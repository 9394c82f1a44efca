"""Tells a steward, in plain words, every kind of number that a study takes from a site."""

from fedval_core.study.study import Study


def describe(study: Study, min_group: int) -> list[str]:
    models = study.models.values()
    group = f"groups of at least {min_group} patients over all sites"
    lines = [
        "Masked counts without outcomes: rows read, patients left by each filter, missing values, "
        "and histograms of each variable and score. The pooled histograms can show a single "
        "patient's value, but not their site, outcome or other values.",
        f"Masked counts of outcomes, in {group}: by score or band of risk, and by bands of each "
        "variable for Table 1.",
        f"Masked sums over {group}: risks, squared errors, ranks, and the likelihood sums of "
        "logistic regressions on each model's risk.",
    ]
    if study.subgroups:
        lines.append(
            f"The same counts and sums within each level of: {', '.join(study.subgroups)}."
        )
    if study.follow_up:
        lines.append(
            "Masked counts of events and censorings by day, within risk groups. A day can hold a "
            "single event."
        )
    if any(each.use.refit or each.markers for each in models):
        lines.append(
            "Masked sums and cross-products of a model's terms and added markers, for refitting. "
            f"A term that singles out fewer than {min_group} patients is not fitted."
        )
    if imputation := study.file.imputation:
        lines.append(
            f"The masked sums again for each of {imputation.sets} imputed sets. Imputation happens "
            "here, and its seed and values stay here. The sets differ only in the patients who "
            "have gaps, so comparing sets, or sets with complete cases, narrows down those "
            "patients' outcomes and scores. Nothing is imputed if there are fewer than "
            f"{min_group} of them."
        )
        if imputation.across_sites:
            lines.append(
                "Masked cross-products of the predictors and outcomes, and this site's mean "
                f"residual, to impute {', '.join(imputation.across_sites)} at sites that lack it."
            )
    return [
        *lines,
        "Masked sums of how a recalibration fitted to the other sites performs here. For this the "
        "site receives the pooled histogram of risks and two pooled sums.",
        "Not masked, under this site's name: the variables declared absent, the patients that "
        f"each model scores, and whether there are {2 * min_group} or more both with and without "
        "the event.",
        "Not masked, under this site's name, and only if so: its events, and its estimates with "
        "standard errors of AUC, O/E, calibration, Brier score and net benefit.",
    ]
