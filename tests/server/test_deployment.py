"""Behind a proxy's prefix, and over TLS."""

import shutil
import ssl
import subprocess

import httpx
import pytest

from tests.server.serving import INPUT, MESSAGES, TEXT, client_for, post, server_process, server_thread


def test_routes_and_their_keys_are_the_same_with_and_without_the_root_path(llm):
    with server_thread(llm, root_path="/llm", api_keys=("a",), metrics_key="m") as client:
        for root in ("", "/llm"):
            assert client.get(f"{root}/health").status_code == 200
            assert client.post(root + MESSAGES, json={}).json()["type"] == "error"
            for path, key, status in (("/v1/models", "a", 200), ("/metrics", "a", 401), ("/metrics", "m", 200)):
                assert client.get(root + path, headers={"x-api-key": key}).status_code == status
        assert client.get("/llm/openapi.json", headers={"x-api-key": "a"}).json()["servers"] == [{"url": "/llm"}]


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_a_config_file_starts_a_server_that_speaks_tls_to_clients_with_a_certificate(tiny_folder, tmp_path):
    cert, key, config = tmp_path / "cert.pem", tmp_path / "key.pem", tmp_path / "serve.yaml"
    command = ["openssl", "req", "-x509", "-nodes", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"]
    command += ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    config.write_text(
        f"model: {tiny_folder}\nmax-model-len: 1k\nroot-path: llm/\n"
        f"ssl-certfile: {cert}\nssl-keyfile: {key}\nssl-ca-certs: {cert}\nssl-cert-reqs: 2\n"
    )
    with server_process(tmp_path / "log", "--config", config) as (_, url):
        context = ssl.create_default_context(cafile=cert)
        with client_for(url, verify=context) as client, pytest.raises(httpx.TransportError):
            client.get("/health")
        context.load_cert_chain(cert, key)
        with client_for(f"{url}/llm", verify=context) as client:
            assert client.get("/v1/models").json()["data"][0]["max_model_len"] == 1000
            assert post(client, TEXT, **INPUT[TEXT], max_tokens=1)["usage"]["completion_tokens"] == 1
    assert url.startswith("https://") and b"\r" not in (tmp_path / "log").read_bytes()
