"""The TRIPOD+AI and TRIPOD-Cluster items that a run can fill. The rest are left blank.

The topics are short paraphrases. Authors must read each item's own wording in the statement.
"""

from fedval_core.report.display import listed, plural, sentences, threshold
from fedval_core.report.document import Block, Cell, Table, row
from fedval_core.report.reading import Reading
from fedval_core.report.sections import methods

_AI_SOURCE = "Collins et al., BMJ 2024;385:e078378"
_CLUSTER_SOURCE = "Debray et al., BMJ 2023;380:e071018"


def checklists(reading: Reading) -> list[Block]:
    legend = "Topics are paraphrased from {}. What is filled in is a start for the authors."
    rows = [row(item, topic, _answer(text)) for item, topic, text in _tripod_ai(reading)]
    header = ["Item", "Topic", "From this run"]
    blocks: list[Block] = [Table("TRIPOD+AI", header, rows, legend.format(_AI_SOURCE), (0, 1, 2))]
    if len(reading.result.sites) > 1:
        rows = [row(topic, _answer(text)) for topic, text in _tripod_cluster(reading)]
        source = legend.format(_CLUSTER_SOURCE)
        blocks.append(Table("TRIPOD-Cluster, by topic", header[1:], rows, source, (0, 1)))
    return blocks


def _answer(text: str) -> Cell:
    return Cell(text) if text else Cell("[For the authors]", state="for_authors")


def _sites(reading: Reading) -> str:
    sites = reading.result.sites
    return f"{plural(len(sites), 'site')}: {listed(sites, 40)}"


def _case_mix(reading: Reading) -> str:
    recorded = any(reading.tables("case_mix", model) for model in reading.models)
    return "See the case mix under Patients." * recorded


def _updates(reading: Reading) -> str:
    return "See Updating." if reading.result.updates else "No model was updated."


def _variation(reading: Reading) -> str:
    return "See Sites." if reading.has("tau2", "meta") else "Not estimated."


def _tripod_ai(reading: Reading) -> list[tuple[str, str, str]]:
    study, about, updated = reading.study, reading.study.file.about, bool(reading.result.updates)
    at = listed([threshold(each) for each in study.thresholds], 12)
    size = methods.sample_size(reading)
    return [
        ("1", "Title", study.title),
        ("2", "Abstract", "See Summary for the main results."),
        ("3a", "Clinical context and reason for the study", ""),
        ("3b", "Whom and what the model is for", ""),
        ("3c", "Known inequalities in health", ""),
        ("4", "Aims", about.objective),
        ("5a", "Where the data came from", about.data_source),
        ("5b", "When they were collected", about.dates),
        ("6a", "Setting and centres", sentences(about.setting, _sites(reading))),
        ("6b", "Who was eligible", methods.eligibility(reading)),
        ("6c", "Treatments given", ""),
        ("7", "Preparing and checking the data", _PREPARATION),
        ("8a", "The outcome and its horizon", methods.outcomes(reading)),
        ("8b", "Who judged the outcome", ""),
        ("8c", "Blinding of that judgement", ""),
        ("9a", "How predictors were chosen", ""),
        ("9b", "The predictors and their measurement", sentences(about.predictors, "See Models")),
        ("9c", "Who judged the predictors", ""),
        ("10", "Size of the study", sentences(size, "See Sample size") * bool(size)),
        ("11", "Missing values", methods.missing_data(reading)),
        ("12a", "Use and splitting of the data", _use_of_data(reading)),
        ("12b", "Form of the predictors", "As each model states them; see Models."),
        (
            "12c",
            "Type of model and how it was built",
            "Existing models were evaluated; see Models.",
        ),
        ("12d", "Handling of differences between sites", methods.heterogeneity(reading) or "None."),
        ("12e", "Measures and plots", methods.measures(reading)),
        ("12f", "Methods of updating", methods.updating(reading) or "None."),
        ("12g", "How predictions were worked out", methods.predictions(reading)),
        ("13", "Class imbalance", "The run did not resample or weight patients."),
        ("14", "Fairness", methods.subgroups(reading)),
        (
            "15",
            "What the models give, and thresholds",
            sentences("Scores or risks; see Models", f"Thresholds: {at}" * bool(at)),
        ),
        ("16", "Development data against these data", _case_mix(reading)),
        ("17", "Ethics and consent", ""),
        ("18a", "Funding", ""),
        ("18b", "Competing interests", ""),
        ("18c", "Protocol", ""),
        ("18d", "Registration", ""),
        ("18e", "Access to the data", ""),
        ("18f", "Access to the code", methods.software(reading)),
        ("19", "Involvement of patients and the public", ""),
        ("20a", "Flow of patients", "See the steps under Patients."),
        ("20b", "Their characteristics", "See Patients, for all sites together."),
        ("20c", "Their case mix against the development data", _case_mix(reading)),
        ("21", "Patients and events in each analysis", "See the table of performance in Summary."),
        ("22", "The full model", "See Models" + ", Updating and the model files" * updated + "."),
        ("23a", "Performance", "See Summary" + " and Subgroups" * bool(study.subgroups) + "."),
        ("23b", "Performance across sites", _variation(reading)),
        ("24", "Results of updating", _updates(reading)),
        ("25", "Interpretation", ""),
        ("26", "Limitations", ""),
        ("27a", "Poor or absent inputs in practice", ""),
        ("27b", "What users must do and know", ""),
        ("27c", "Further research", ""),
    ]


_PREPARATION = (
    "Values were checked against the same types, units and ranges at every site. Numbers that were "
    "unreadable or out of range counted as missing."
)


def _use_of_data(reading: Reading) -> str:
    return sentences(
        "All patients that a model could score served for its evaluation, with no random split",
        "Sites were left out in turn to validate the recalibration" * reading.has("n", "held_out"),
    )


def _tripod_cluster(reading: Reading) -> list[tuple[str, str]]:
    further = ["Subgroups"] * bool(reading.study.subgroups) + ["Imputation"] * reading.imputes
    return [
        ("The clusters", f"{_sites(reading)}."),
        ("How they were chosen", ""),
        ("Size of the study", methods.sample_size(reading)),
        ("Preparing the data in each cluster", _PREPARATION),
        ("Missing values", methods.missing_data(reading)),
        ("Risk of bias in each cluster", ""),
        ("How predictions were worked out", methods.predictions(reading)),
        ("Measures", methods.measures(reading)),
        ("Handling of heterogeneity", methods.heterogeneity(reading) or "None."),
        ("Methods of updating", methods.updating(reading) or "None."),
        ("Patients and events in each cluster", "See Sites."),
        ("Flow, characteristics and missing values in each cluster", ""),
        ("Case mix against the development data", _case_mix(reading)),
        ("Performance overall and in each cluster", "See Summary and Sites."),
        ("Heterogeneity found", _variation(reading)),
        ("The updated model", _updates(reading)),
        ("Subgroup and sensitivity analyses", f"See {listed(further)}." if further else "None."),
        ("Interpretation and limitations", ""),
        ("Funding", ""),
    ]
