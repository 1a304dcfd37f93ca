# An experiment's grid becomes jobs, four Parquet tables and figures. See docs/.

from snakemake.utils import min_version

min_version("9.27")

from shardbench.driver import Driver

driver = Driver(workflow, config)


include: "workflow/rules/data.smk"
include: "workflow/rules/measure.smk"
include: "workflow/rules/report.smk"


rule all:
    default_target: True
    input:
        rules.verdict.output,


onstart:
    driver.start()


onerror:
    driver.report_what_there_is()
