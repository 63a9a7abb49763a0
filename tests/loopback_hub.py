"""As much of the Hugging Face Hub as the real client needs to push and fetch models and datasets, on 127.0.0.1."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlparse

TOKEN = "hf_loopbackOnlyToken"
LICENCES = ["mit", "apache-2.0", "cc-by-4.0"]
PAGE = 25  # entries of a tree in one reply


class LoopbackHub(ThreadingHTTPServer):
    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.private, self.blobs, self.refuses_commits = {}, {}, {}, False
        self.read_only, self.downloaded = set(), set()
        self.gates = {}  # by repository: why its files are refused
        self.max_siblings = None
        self.downloads_left = None  # after so many files, every request for another gets a 429
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.env = {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_TOKEN": TOKEN,
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_DATASETS_CACHE": str(home / "datasets"),
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",  # `datasets` would report each load to another host
        }
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def revision(self, repo):
        return hashlib.sha1(b"".join(name.encode() + content for name, content in self.files[repo].items())).hexdigest()

    def entries(self, repo):
        """Every file and folder by its path, as the Hub describes them."""
        found = {}
        for path, content in sorted(self.files[repo].items()):
            for folder in (path[: slash.start()] for slash in re.finditer("/", path)):
                found[folder] = {"type": "directory", "path": folder, "size": 0, "oid": "0" * 40}
            found[path] = {"type": "file", "path": path, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
        return found

    def allows_download(self):
        with self.lock:
            if self.downloads_left is not None:
                self.downloads_left -= 1
            return self.downloads_left is None or self.downloads_left >= 0


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *ignored):
        pass

    def reply(self, content, status=200, headers=()):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "Content-Type": "application/json", **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def do_PUT(self):
        self.server.blobs[self.path.rpartition("/")[2]] = self.body()
        self.reply({})

    def do_POST(self):
        hub, body, path = self.server, self.body(), urlparse(self.path).path
        if match := re.match(r"/api/\w+/(.+)/paths-info/", path):
            entries, asked = hub.entries(match[1]), parse_qs(body.decode()).get("paths", [])
            return self.reply([entries[name] for name in asked if name in entries])
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.reply({"error": "Invalid credentials"}, 401)
        if path == "/api/repos/create":
            asked = json.loads(body)
            repo = f"{asked.get('organization') or 'me'}/{asked['name']}"
            if repo in hub.read_only:
                return self.reply({"error": "No rights in this namespace"}, 403)
            status = 409 if repo in hub.files else 200
            hub.files.setdefault(repo, {})
            hub.private.setdefault(repo, bool(asked.get("private") or asked.get("visibility") == "private"))
            return self.reply({"url": f"{hub.url}/{repo}"}, status)
        if path == "/api/validate-yaml":
            licence = re.search(r"(?m)^license: (\S*)", json.loads(body)["content"])
            if licence and licence[1] not in LICENCES:
                return self.reply({"errors": [{"message": f'"license" must be one of {LICENCES}'}]}, 400)
        if "/preupload/" in path:
            files = [
                {
                    "path": file["path"],
                    "uploadMode": "lfs" if file["size"] > 100_000 else "regular",
                    "shouldIgnore": False,
                }
                for file in json.loads(body)["files"]
            ]
            return self.reply({"files": files})
        if path.endswith("/objects/batch"):
            objects = json.loads(body)["objects"]
            return self.reply(
                {"objects": [o | {"actions": {"upload": {"href": f"{hub.url}/lfs/{o['oid']}"}}} for o in objects]}
            )
        if match := re.match(r"/api/models/(.+)/commit/", path):
            return self.commit(match[1], body)
        return self.reply({})

    def commit(self, repo, body):
        hub = self.server
        if hub.refuses_commits:
            return self.reply({"error": "Storage quota exceeded"}, 403)
        for line in map(json.loads, body.splitlines()):
            value = line["value"]
            if line["key"] == "deletedFile":
                del hub.files[repo][value["path"]]
            elif line["key"] != "header":
                content = hub.blobs[value["oid"]] if line["key"] == "lfsFile" else base64.b64decode(value["content"])
                hub.files[repo][value["path"]] = content
        return self.reply(
            {"commitUrl": f"{hub.url}/{repo}/commit/{hub.revision(repo)}", "commitOid": hub.revision(repo)}
        )

    def do_GET(self):
        hub = self.server
        match = re.match(
            r"(?:/api/models|/api/datasets|/datasets)?/([^/]+/[^/]+)(?:/(\w+)/[^/]+/?(.*))?",
            unquote(urlparse(self.path).path),
        )
        if not match or match[1] not in hub.files:
            return self.reply({"error": "Not found"}, 404, {"X-Error-Code": "RepoNotFound"})
        repo, action, name = match.groups()
        if self.path.endswith("/auth-check/write") and repo in hub.read_only:
            return self.reply({"error": "This token may only read"}, 403)
        files, revision = hub.files[repo], hub.revision(repo)
        # A gated repository shows its card and its list of files to everyone.
        if repo in hub.gates and (self.path.endswith("/auth-check") or (action == "resolve" and name != "README.md")):
            status = 403 if self.headers.get("Authorization") else 401
            headers = {"X-Error-Code": "GatedRepo", "X-Error-Message": hub.gates[repo]}
            return self.reply({"error": hub.gates[repo]}, status, headers)
        if action == "tree":
            return self.tree(repo, name)
        if action != "resolve":
            siblings = [{"rfilename": path} for path in files][: hub.max_siblings]
            return self.reply({"id": repo, "sha": revision, "private": hub.private[repo], "siblings": siblings})
        if name not in files:
            return self.reply({}, 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": revision})
        headers = {"ETag": f'"{hashlib.sha1(files[name]).hexdigest()}"', "X-Repo-Commit": revision}
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.reply(files[name][int(part[1]) : int(part[2]) + 1], 206, headers)
        if self.command == "GET":
            if not hub.allows_download():
                return self.reply({"error": "You have used up your requests"}, 429)
            hub.downloaded.add(name)
        return self.reply(files[name], headers=headers)

    def tree(self, repo, folder):
        entries, url = self.server.entries(repo), urlparse(self.path)
        if folder and entries.get(folder, {}).get("type") != "directory":
            return self.reply({"error": "No such folder"}, 404, {"X-Error-Code": "EntryNotFound"})
        query, prefix = parse_qs(url.query), f"{folder}/" if folder else ""
        is_recursive, start = query.get("recursive", [""])[0].lower() == "true", int(query.get("cursor", [0])[0])
        listed = [
            entry
            for path, entry in entries.items()
            if path.startswith(prefix) and (is_recursive or "/" not in path[len(prefix) :])
        ]
        link = f'<{self.server.url}{url.path}?recursive={is_recursive}&cursor={start + PAGE}>; rel="next"'
        return self.reply(listed[start : start + PAGE], headers={"Link": link} if start + PAGE < len(listed) else {})

    do_HEAD = do_GET
