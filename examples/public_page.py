"""A world on a public page. This back end keeps the API key, and gives each visitor a token.

export WORLDREEL_API_KEY=choose-one
worldreel serve --model demo --allow-origins http://127.0.0.1:9000 &
python examples/public_page.py
"""

import argparse
import hashlib
import os
import secrets
from pathlib import Path
from typing import Annotated

import httpx
import uvicorn
from fastapi import Cookie, FastAPI, Response
from fastapi.responses import FileResponse

parser = argparse.ArgumentParser()
parser.add_argument("--server", default="http://127.0.0.1:8000")
parser.add_argument("--port", type=int, default=9000)
options = parser.parse_args()

worldreel = httpx.Client(
    base_url=options.server, headers={"Authorization": f"Bearer {os.environ['WORLDREEL_API_KEY']}"}
)
app = FastAPI()


@app.get("/")
def page() -> FileResponse:
    return FileResponse(Path(__file__).with_suffix(".html"))


@app.post("/token")
def token(response: Response, visitor: Annotated[str | None, Cookie()] = None) -> dict[str, str]:
    # Your own sign-in goes here. This one takes anybody, and knows them again by a cookie.
    visitor = visitor or secrets.token_urlsafe()
    response.set_cookie("visitor", visitor, httponly=True, samesite="strict")
    user = f"visitor-{hashlib.sha256(visitor.encode()).hexdigest()[:24]}"  # so that a name does not give the cookie

    grant = {"user": user, "expires_in": 900, "max_streams": 1, "max_seconds": 300}
    made = worldreel.post("/v1/tokens", json=grant).raise_for_status().json()
    return {"address": options.server, "token": made["token"]}


uvicorn.run(app, host="127.0.0.1", port=options.port)
