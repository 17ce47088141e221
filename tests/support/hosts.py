"""Hosts on a network of their own: namespaces, a bridge and a name server. This needs root.

Nothing joins them to this machine's network, and they vanish with their processes.
"""

import json
import signal
import subprocess
import sys
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.servers import Service, parse_metrics, wait_for

_NAME_SERVER = "10.77.0.1"
_GET = """
import sys, urllib.request as web
url, body = sys.argv[1], sys.argv[2].encode() or None
print(web.build_opener(web.ProxyHandler({})).open(url, body, timeout=10).read().decode())
"""


class Host:
    def __init__(self, cleanup, name, address):
        self.name, self.address, self._cleanup = name, address, cleanup
        script = "echo; exec cat"  # holds the namespaces until its input closes
        holder = ["unshare", "--net", "--mount", "--uts", "sh", "-c", script]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.holder = cleanup.enter_context(subprocess.Popen(holder, **pipes))
        assert self.holder.stdout.readline(), "these tests need root"
        self.enter = ["nsenter", f"--target={self.holder.pid}", "--net", "--mount", "--uts"]
        self.shell(f"hostname {name} && ip link set lo up")

    def run(self, *command, **options):
        return subprocess.run([*self.enter, *command], capture_output=True, text=True, **options)

    def shell(self, script):
        result = self.run("sh", "-c", script)
        assert result.returncode == 0, result.stderr

    def start(self, *command, env=None):
        return self._cleanup.enter_context(Service(*command, env=env, command=self.enter))

    def get(self, port, path, body=""):
        """The reply's body, or None after anything but success. With a `body`, this is a POST."""
        result = self.run(sys.executable, "-c", _GET, f"http://127.0.0.1:{port}{path}", body)
        return None if result.returncode else result.stdout

    def metrics(self):
        return parse_metrics(self.get(8001, "/metrics"))


class Network(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self._names, self._num_hosts = defaultdict(list), 1
        self._table, self._resolver = folder / "names", folder / "resolv.conf"
        self._table.touch()
        self._resolver.write_text(f"nameserver {_NAME_SERVER}\n")
        self._switch = Host(self, "switch", _NAME_SERVER)
        self._switch.shell(
            f"ip link add lan up type bridge && ip address add {_NAME_SERVER}/24 dev lan"
        )
        alone = "--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts", "--local=/#/"
        self._dns = self._switch.start("dnsmasq", *alone, f"--addn-hosts={self._table}")
        self._dns.wait_for_log("read ")

    def add_host(self, name):
        self._num_hosts += 1
        host = Host(self, name, f"10.77.0.{self._num_hosts}")
        self._switch.shell(
            f"ip link add to-{host.holder.pid} up master lan type veth"
            f" peer eth0 netns {host.holder.pid}"
        )
        host.shell(
            f"ip address add {host.address}/24 dev eth0 && ip link set eth0 up"
            f" && mount --bind {self._resolver} /etc/resolv.conf"
        )
        self.list_under(name, host)
        return host

    def list_under(self, name, host):
        self._names[name].append(host)
        self._publish()

    def unlist(self, host):
        self._names.update({n: [h for h in s if h is not host] for n, s in self._names.items()})
        self._publish()

    @contextmanager
    def cut(self, host):
        """Packets are lost without a word, as when a cable beyond the first switch fails."""
        self._switch.shell(f"ip link set to-{host.holder.pid} nomaster")
        yield
        self._switch.shell(f"ip link set to-{host.holder.pid} master lan")

    @contextmanager
    def streams(self, address, count, api_key=""):
        """Keeps streams of the Python client running. All must end well, and alike for a seed."""
        script = Path(__file__).with_name("steady_streams.py")
        env = {"NANOSERVE_API_KEY": api_key}
        client = self.add_host("client").start(sys.executable, script, address, count, env=env)
        client.wait_for_log("streaming")
        yield
        client.process.terminate()
        assert client.process.wait(120) == 0, client.log
        answers = json.loads(client.log.splitlines()[-1])
        assert [len(set(each)) for each in answers] == [1] * count
        assert min(map(len, answers)) >= 2

    def _publish(self):
        lines = (f"{host.address} {name}\n" for name, each in self._names.items() for host in each)
        self._table.write_text("".join(lines))
        reads = self._dns.log.count("read ")
        self._dns.process.send_signal(signal.SIGHUP)
        wait_for(lambda: self._dns.log.count("read ") > reads)
