"""The router takes text in and streams text out. It keeps no state that outlives a call.

A request passes through these files, in this order:

    service.py               opens the ports and connects the parts
    api/                     parses gRPC or HTTP into a Request
    auth.py                  checks the caller's key and limits, which keys/ holds
    core.py                  prepares the request, runs it, and streams its pieces
    cluster/catalog.py       finds the model that the request names
    text/pipeline.py         tokenizes it into a RequestState, with a ChoiceState for each choice
    cluster/dispatcher.py    submits each choice to a scheduler, and again after a failure
    text/choice_state.py     turns the scheduler's tokens back into text
"""
