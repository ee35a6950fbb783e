"""Sign-ins that a release began or finished go on with today's server and client."""

import json
import shutil

from tests.release import rig, sign_in

ADA = sign_in.PROVIDER + "#ada"


def test_every_step_of_a_sign_in_goes_on(redis, tmp_path):
    """One test, since no two can have the fixed ports at once."""
    for release in rig.RELEASES[1:]:
        made = json.loads((rig.MADE / release / "sign_ins.json").read_text())
        client_id = made["client_id"]
        rig.restore(made, redis)
        with sign_in.serving(redis, made["time"] + 10) as (provider, browser):
            provider.codes.update(made["provider"]["codes"])
            provider.refresh_tokens.update(made["provider"]["refresh_tokens"])
            browser.headers["cookie"] = made["cookie"]

            principal, upstream_token = browser.whoami(made["tokens"])
            assert principal == ADA
            assert upstream_token in made["provider"]["access_tokens"]
            assert browser.whoami(browser.refresh(client_id, made["tokens"]))[0] == ADA
            for code in (
                made["code"],
                browser.code_from(made["callback"]),
                browser.code_from(browser.consent(made["consent_form"])),
                browser.sign_in(client_id),
            ):
                assert browser.whoami(browser.redeem(client_id, code))[0] == ADA

            token_file = shutil.copy(rig.MADE / release / "tokens.json", tmp_path)
            assert sign_in.call_with(token_file, made["time"] + 10) == ADA
            # Two hours on, the client takes its access token for spent, and refreshes.
            before = (tmp_path / "tokens.json").read_text()
            assert sign_in.call_with(token_file, made["time"] + 7200) == ADA
            assert (tmp_path / "tokens.json").read_text() != before
