"""Checks that each guard of `Login` has a test. Run this module with `python -m`.

Each guard is taken out of a copy of the package in turn, and its test must then fail.
Arguments narrow the run to the rules with those numbers.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import arbormcp
from tests.support import ROOT

PACKAGE = Path(arbormcp.__file__).parent
LOGIN = Path("_auth", "login")

SKIP_CONSENT = """page.status = 303
        page.headers["location"] = self._provider.url
        return _with_cookie(page, browser)"""

# For each file under _auth/login: the test, the guard, and what takes its place.
GUARDS = {
    "browser.py": [
        ("1_pkce", "is_s256 and ", ""),
        ("1_pkce", " and _256_BITS.fullmatch(challenge)", ""),
        ("1_the_provider", "(asked, secrets.token_urlsafe(32),", '(asked, "x" * 43,'),
        ("2_consent_is", 'form.get("decision") != "allow"', "False"),
        (
            "2_consent_cannot",
            "= secrets.token_urlsafe(32)\n        ticket",
            "= 'x' * 43\n        ticket",
        ),
        ("2_consent_is", "return _with_cookie(page, browser)", SKIP_CONSENT),
        ("3_an_error", "if is_on_this_device(redirect_uri)", "if True"),
        ("4_state_comes", "_vault.take(", "_vault.get("),
        ("4_state_comes", "state = secrets.token_urlsafe(32)", 'state = "x"'),
        ("4_state_comes", '"__Host-', '"'),
        ("4_state_comes", " HttpOnly;", ""),
        ("4_state_comes", " Secure;", ""),
        ("4_state_comes", " SameSite=Lax;", ""),
        ("4_state_stays", "hashed(state, browser)", "hashed(state)"),
        ("4_each_step", "pending, STEP_LIFETIME", "pending, 9999"),
        ("4_each_step", "time.time() + STEP_LIFETIME", "time.time() + 9999"),
        ("4_pending", "begun > MAX_PENDING", "False"),
        ("5_every", ', "iss": request.issuer', ""),
        ("7_tokens", "check_resource(query, self._resource)", "pass"),
        ("7_tokens", '"response_type": "code",', '"resource": self._resource,'),
    ],
    "backchannel.py": [("7_tokens", "check_resource(form, self._resource)", "pass")],
    "clients.py": [
        ("3_redirects", "if _without_port(asked) not in", "if False and 0 not in"),
        ("3_only_safe", "not self._is_allowed(uri)", "False"),
        ("3_only_safe", "well_formed[1] in self._schemes", "True"),
        ("11_what", "filter(str.isprintable, spaced)", "spaced"),
    ],
    "grants.py": [
        ("1_pkce", "not compare_digest(", "False and compare_digest("),
        ("5_a_code_is", "client_id != asked.client_id", "False"),
        ("5_a_code_is", 'redirect_uri not in ("", asked.redirect_uri)', "False"),
        ("5_a_code_lasts", "CODE_LIFETIME = 60", "CODE_LIFETIME = 600"),
        ("5_of_those", "_vault.take(", "_vault.get("),
        ("5_a_second", 'await self.end(grant_id, "its code was used twice")', "pass"),
        ("6_an_old", "grant.generation + 1", "grant.generation"),
        ("6_an_old", "return just_rotated and ", "return "),
        ("6_only", " and generation == grant.generation - 1", ""),
        ("6_a_grant", "30 * 86_400", "31 * 86_400"),
        ("9_the_store", "hashed(code)", "code"),
        ("12_allow", 'raise OAuthError("access_denied"', "allowed = (0"),
        ("12_allow", 'raise await self._ended(grant_id, "allow=', 'allowed = (0, "'),
        ("12_allow", "set(allowed).intersection(grant.scopes)", "grant.scopes"),
    ],
    "tokens.py": [
        (
            "6_a_refresh",
            ("grant_expires, client_id", "open(token, client_id)"),
            ("grant_expires", "open(token)"),
        ),
        ("7_an_access", "ACCESS_LIFETIME = 600", "ACCESS_LIFETIME = 6000"),
    ],
    "service.py": [
        (
            "7_a_server",
            ("Tokens(keys, resource)", "[resource, provider"),
            ('Tokens(keys, "")', "[provider"),
        ),
        ("7_a_grant", "forgettings == self._forgettings", "True"),
        ("7_an_access", "(digest, principal, expires)", "(digest, principal, 2**40)"),
        (
            "8_the_providers",
            "grant.identity.claims,",
            "{**grant.identity.claims, 't': grant.identity.access_token},",
        ),
        (
            "12_a_failing",
            'raise OAuthError("server_error", problem, 500) from None',
            "return ()",
        ),
    ],
    "providers.py": [
        ("8_the_id", "await self._jwts.verify(parsed)", "pass"),
        ("8_the_id", "not names_audience(claims, client_id)", "False"),
        ("8_the_id", 'claims.get("azp", client_id) != client_id', "False"),
        ("8_the_id", 'claims.get("nonce") != nonce', "False"),
        ("8_a_refresh", "self._issuer.subject_id(claims) != identity.id", "False"),
        ("12_people", 'str(user["id"])', 'user["login"]'),
    ],
    "../jwts.py": [
        ("8_the_id", "not self._issuer.is_named_in(parsed.claims)", "False"),
        ("8_the_id", '"verify_aud": False', '"verify_aud": False, "verify_exp": False'),
        ("8_the_id", 'raise Invalid("no key of its issuer signed it")', "pass"),
    ],
    "vault.py": [
        (
            "9_the_store",
            (
                "self._ciphers[0].encrypt(nonce, plain, name.encode())",
                "cipher.decrypt(sealed.nonce, sealed.data, name.encode())",
            ),
            ("plain", "sealed.data"),
        ),
        ("9_a_record", "name.encode()", "None"),
    ],
    "documents.py": [
        ("10_only_public", "not all(map(is_public", "not any(map(is_public"),
        ("10_only_public", "address not in _IPV6_UNICAST or ", ""),
        (
            "10_odd",
            "_fetch(_checked(url))",
            "_fetch(httpx.URL(url[:99].replace(':port', '')))",
        ),
        ("10_the_checked", "url.copy_with(host=address)", "url"),
        ("10_the_certificate", "verify=tls_context()", "verify=False"),
        ("10_no_proxy", "response.status_code != 200", "False"),
        (
            "10_no_proxy",
            "verify=tls_context()",
            "tls_context(), proxy=__import__('os').environ['https_proxy']",
        ),
        ("10_size", "5 * 1024", "5 * 1024**3"),
        ("10_size", "fail_after(TIMEOUT)", "fail_after(None)"),
        ("10_the_cache", "len(self._cached) > MAX_CACHED", "False"),
        ("10_fetches", "self._fetching >= MAX_FETCHES", "False"),
    ],
    "pages.py": [
        ("2_consent_is", "warning=Html(warning)", 'warning=""'),
        ("11_what", "escape(value)", "value"),
        ("11_pages", "default-src 'none'; ", ""),
        ("11_pages", "\"frame-ancestors 'none'\"", '""'),
    ],
    "web.py": [
        ("4_a_cookie", r'strip(" \t")', "strip()"),
        ("11_pages", '"cache-control": "no-store",', ""),
    ],
    "login.py": [
        ("2_consent_cannot", " and origin == origin_of(self._resource).encode()", ""),
        ("12_it_does", "not callable(allow)", "False"),
    ],
    "rules.py": [("12_no_rule", "claim.lower() in _CHANGEABLE", "False")],
}


def without(source, guard, replacement):
    """A guard that is made of several parts is a tuple."""
    if isinstance(guard, str):
        guard, replacement = [guard], [replacement]
    for old, new in zip(guard, replacement, strict=True):
        assert old in source, f"The code no longer has: {old}"
        source = source.replace(old, new)
    compile(source, "the changed file", "exec")
    return source


def rule_of(test):
    return int(test.partition("_")[0])


def failure(test, folder):
    """What the test fails with, on the package in `folder`. None if it passes."""
    files = [
        file
        for file in Path(__file__).parent.glob("test_*.py")
        if f"def test_{test}" in file.read_text(encoding="utf-8")
    ]
    assert files, f"There is no test_{test}."
    options = ["-q", "-x", "-p", "no:cacheprovider", "-k", f"test_{test} and not trio"]
    command = [sys.executable, "-m", "pytest", *files, *options]
    env = {**os.environ, "PYTHONPATH": folder, "COLUMNS": "250"}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    if done.returncode == 0:
        return None
    # A package that cannot start would fail every test, and show nothing.
    assert re.search(r"^1 failed", done.stdout, re.MULTILINE), done.stdout
    return re.search(r"^FAILED .*? - (.*)", done.stdout, re.MULTILINE)[1][:100]


def main(rules):
    survivors = 0
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copytree(PACKAGE, Path(folder, "arbormcp"))
        for rule in rules:
            assert failure(f"{rule}_", folder) is None, f"Rule {rule} fails as it is."
        for name, guards in GUARDS.items():
            file = copy / LOGIN / name
            source = file.read_text(encoding="utf-8")
            for test, guard, replacement in guards:
                if rule_of(test) not in rules:
                    continue
                file.write_text(without(source, guard, replacement), encoding="utf-8")
                shutil.rmtree(file.parent / "__pycache__", ignore_errors=True)
                reason = failure(test, folder)
                survivors += reason is None
                print(f"{test}, {guard!r}: {reason or 'STILL PASSES'}", flush=True)
            file.write_text(source, encoding="utf-8")
    return survivors


if __name__ == "__main__":
    sys.exit(main([*map(int, sys.argv[1:])] or range(1, 13)))
