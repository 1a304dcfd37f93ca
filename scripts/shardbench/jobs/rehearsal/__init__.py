"""The rehearsal job: one rank of a train job, alone on its device, under the unchanged engine.

private_c10d.py hands every collective to peers.py, which stands in for the other ranks, and
timeline.py records when each was issued and needed. job.py takes the steps.
"""
