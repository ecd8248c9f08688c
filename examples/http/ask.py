"""One question from Python, with the standard library: reserve, call the model, settle.

    ration dev
    python3 ask.py
"""

import json
import os
import sys
import urllib.error
import urllib.request
import uuid

URL = os.environ.get("RATION_URL", "http://127.0.0.1:7421")
KEY = os.environ.get("RATION_KEY", "")


def ration(call, **fields):
    """Return the response, which may be a denial, or raise on an error."""
    headers = {"authorization": f"Bearer {KEY}", "content-type": "application/json"}
    request = urllib.request.Request(f"{URL}/v1/{call}", json.dumps(fields).encode(), headers)
    try:
        with urllib.request.urlopen(request, timeout=10) as response:
            return json.load(response)
    except urllib.error.HTTPError as response:
        if "x-quota-reason" in response.headers:
            return json.load(response)
        raise RuntimeError(f"{call}: {response.code} {response.read().decode()}") from None


def ask_model():
    """Stand in for a model: return its answer and its usage."""
    return "Forty-two.", {"input_tokens": 700, "output_tokens": 250}


# With the request_id, a reserve whose reply was lost can be sent again.
reserved = ration("reserve", user="alice", estimate={"tokens": 1200}, request_id=str(uuid.uuid4()))
if not reserved["granted"]:
    sys.exit(reserved["denial"]["message"])

try:
    answer, usage = ask_model()
except Exception:
    ration("refund", reservation_id=reserved["reservation_id"])
    raise
ration("settle", reservation_id=reserved["reservation_id"], usage=usage)
print(answer)
