FIGURES = driver.report_file("figures")
PAGE = driver.report_file("index.html")


rule report:
    """The tables, the figures and index.html."""
    input:
        driver.records,
    output:
        # Snakemake deletes a rule's outputs before it runs and after it fails. The old report must
        # outlast both, so its files count as outputs only while they are missing.
        tables=driver.missing(*driver.tables),
        figures=[directory(path) for path in driver.missing(FIGURES)],
        page=driver.missing(PAGE),
        # Named by a digest of the plan and the report's code, so a change to either reruns this.
        stamp=driver.stamp,
    log:
        driver.report_file("report.log"),
    localrule: True
    conda:
        "../../envs/shardbench.yaml"
    params:
        python=driver.python,
    shell:
        "{params.python:q} -m shardbench.workflow.tasks report {output.stamp:q} {log:q}"


rule verdict:
    """Fails, once the report is built, if any run ended without an answer or none was measured."""
    input:
        stamp=rules.report.output.stamp,
        # For `snakemake --report`.
        figures=report(
            FIGURES, patterns=["{name}.png"], category="Figures", labels={"figure": "{name}"}
        ),
        page=report(PAGE, category="Report"),
    output:
        touch(driver.report_file(".answered")),
    log:
        driver.verdict_log,
    localrule: True
    conda:
        "../../envs/shardbench.yaml"
    params:
        python=driver.python,
    shell:
        "{params.python:q} -m shardbench.workflow.tasks verdict {input.stamp:q} {log:q}"


rule track:
    """Sends the finished runs to one of the experiment's `trackers`."""
    input:
        rules.report.output.stamp,
    output:
        touch(driver.report_file(".tracked-{tracker}")),
    log:
        driver.report_file("{tracker}.log"),
    localrule: True
    conda:
        "../../envs/shardbench.yaml"
    params:
        python=driver.python,
    shell:
        "{params.python:q} -m shardbench.workflow.tasks track {output:q} {log:q}"
