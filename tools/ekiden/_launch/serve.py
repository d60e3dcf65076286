"""`ekiden serve`: starts engine processes, and serves HTTP in this one."""

import asyncio
import contextlib
import dataclasses
import itertools
import logging
import os
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

from msgspec.structs import replace

from ekiden._foreign.translation import translate_keywords
from ekiden._launch.child import Launch, Supervised, start_children
from ekiden._launch.hosting import bind, make_worker, run_until_signal, split_options, warn_of_unread_keys
from ekiden._launch.probe import probe_links
from ekiden._launch.supervisor import OwnProcess, agree_on_fallbacks, connect, start_engine, time_allowed_to_replace
from ekiden._launch.topology import Topology, plan_launches, plan_side_launch
from ekiden._launch.updates import check_adapters, set_up_updates
from ekiden._process import configure_logging
from ekiden_engine.checkpoint.config import read_model_config
from ekiden_engine.checkpoint.files import find_model, read_tokenizer_files
from ekiden_engine.checkpoint.found import FoundModel
from ekiden_engine.checkpoint.hub import using_download_dir
from ekiden_engine.config import DEFAULT_MODEL, EngineConfig
from ekiden_engine.devices import assign_devices, choose_device
from ekiden_engine.inspection import SIDE_MODELS, find_side_model, obtain_model, pin_tokenizer
from ekiden_engine.served_files import override_tokenizer, read_served_tokenizer
from ekiden_engine.tiers.memory import hold_memory_tier
from ekiden_frontend.config import FrontendConfig
from ekiden_frontend.fleet.attachments import check_address
from ekiden_frontend.fleet.fleet import Fleet
from ekiden_frontend.fleet.limits import check_has_flags
from ekiden_frontend.fleet.member import Member
from ekiden_frontend.fleet.supervisor import supervise
from ekiden_frontend.router.base import Router
from ekiden_frontend.router.handle import Role
from ekiden_frontend.updates.setup import UpdateSetup
from ekiden_transport.client.connection import EngineConnection
from ekiden_transport.errors import StartupError
from ekiden_transport.net.keys import Keyring, load_keyring
from ekiden_transport.net.runtime_folder import runtime_folder
from ekiden_transport.protocol.messages import Task
from ekiden_transport.support.extras import require_extra
from ekiden_transport.support.tasks import run_together

if TYPE_CHECKING:
    from ekiden_frontend.worker import HttpWorker

logger = logging.getLogger("ekiden")

_ATTACH_TIMEOUT_S = 600
# The engines' flags that mean something to a frontend too.
_FLAGS_OF_BOTH = (
    "cluster_key",
    "download_dir",
    "tokenizer",
    "tokenizer_revision",
    "tokens_only",
    "enable_debug",
    "enable_lora",
    "enable_weight_updates",
)


@dataclass(frozen=True)
class Plan:
    """The engines to serve with. `launches` are the topology's first ones, and then those of any side models."""

    config: EngineConfig
    topology: Topology
    launches: list[Launch]
    addresses: Sequence[str] = ()  # Of the topology's other engines.
    start: Callable[[Launch], Awaitable[Supervised]] = start_engine
    updates: UpdateSetup | None = None
    cluster: str | None = None
    ray_address: str | None = None


@dataclass(frozen=True)
class RunningEngines:
    """A plan's engines once they are ready, and the frontend for them. `keep_all` replaces those that are lost."""

    worker: "HttpWorker"
    fleets: list[Fleet]
    keys: Keyring
    attached: list[tuple[Member, str]]
    keep_all: Callable[[], Coroutine[Any, Any, None]]


def serve(
    model: str | os.PathLike[str] = DEFAULT_MODEL,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    engines: int | None = None,
    prefill: int | None = None,
    decode: int | None = None,
    router_mode: str | None = None,
    router_type: type[Router] | None = None,
    pd_balance_factor: float = 0.0,
    attach: str | Sequence[str] = (),
    cluster: Literal["ray"] | None = None,
    ray_address: str | None = None,
    log_level: str | None = None,
    log_format: str | None = None,
    **options: Any,
) -> None:
    """Serve a model over HTTP until SIGINT or SIGTERM. The keywords are the flags of `ekiden serve`.

    Raises `StartupError` if it cannot start, and `EngineUnavailableError` if its engines die and cannot be replaced.
    """
    configure_logging(log_level, log_format)
    options = {"engines": engines} | translate_keywords(options)
    plan, frontend = read_options(
        model,
        prefill=prefill,
        decode=decode,
        router_mode=router_mode,
        router_type=router_type,
        pd_balance_factor=pd_balance_factor,
        attach=attach,
        cluster=cluster,
        ray_address=ray_address,
        **options,
    )
    warn_of_unread_keys(frontend)
    with contextlib.suppress(KeyboardInterrupt), bind(host, port) as listener, prepare_launches(plan, frontend) as plan:
        run_until_signal(serve_engines(plan, frontend, listener))


def read_options(
    model: str | os.PathLike[str],
    *,
    engines: int | None = None,
    prefill: int | None = None,
    decode: int | None = None,
    router_mode: str | None = None,
    router_type: type[Router] | None = None,
    pd_balance_factor: float = 0.0,
    attach: str | Sequence[str] | None = None,
    cluster: Literal["ray"] | None = None,
    ray_address: str | None = None,
    **options: Any,
) -> tuple[Plan, FrontendConfig]:
    """Check the flags, before anything is read or started. The plan has no launches yet."""
    if router_mode and router_type:
        raise StartupError("give either router_mode or router_type")
    if cluster not in ("ray", None) or (ray_address and not cluster):
        raise StartupError("--cluster must be ray, and --ray-address needs it")
    frontend, config = split_options(os.fspath(model), options)
    check_adapters(frontend, config)
    attached = list(map(_read_attachment, [attach] if isinstance(attach, str) else attach or ()))
    roles = [role for role, _ in attached]
    topology = Topology.from_flags(engines, prefill, decode, router_type or router_mode, pd_balance_factor, roles)
    count = len(topology.roles) - len(attached)
    if not count:
        _refuse_engine_flags(config, cluster)
    addresses = [address for _, address in attached]
    return Plan(config, topology, [], addresses, cluster=cluster, ray_address=ray_address), frontend


@contextlib.contextmanager
def prepare_launches(plan: Plan, frontend: FrontendConfig) -> Iterator[Plan]:
    """Download the models, hold what their engines share, and yield the plan with its launches."""
    config, topology, cluster, ray_address = plan.config, plan.topology, plan.cluster, plan.ray_address
    count = len(topology.roles) - len(plan.addresses)
    labels = [f"engine {id}" for id in range(count)] if len(topology.roles) > 1 else [""] * count
    with contextlib.ExitStack() as stack, contextlib.ExitStack() as downloading:
        downloading.enter_context(using_download_dir(config.download_dir))
        named: dict[Task, str | None] = {"embed": frontend.embedding_model, "rerank": frontend.reranker_model}
        side_models = {task: _find_side_model(name, task, config, count > 0) for task, name in named.items() if name}
        if not count:
            plan = dataclasses.replace(plan, config=pin_tokenizer(config))
        else:
            if not cluster:  # Before the download, which may be long.
                config = choose_device(config)
            config = stack.enter_context(hold_memory_tier(config))
            config, folder = obtain_model(config, [] if cluster else assign_devices(config, count))
            plan = dataclasses.replace(plan, config=config)
            if cluster:
                require_extra("cluster", "ray", "--cluster ray")
                from ekiden._launch.ray import place_engines

                launches, start = stack.enter_context(place_engines(config, folder, labels, ray_address))
                keyed = replace(config, cluster_key=launches[0].config.cluster_key)
                plan = dataclasses.replace(plan, config=keyed, launches=launches, start=start)
            else:
                plan.launches.extend(plan_launches(config, folder, labels))
        updates = stack.enter_context(set_up_updates(frontend, config, plan.launches, are_here=not cluster))
        plan = dataclasses.replace(plan, updates=updates)
        for id, (task, found) in enumerate(side_models.items(), len(topology.roles)):
            own = found.with_weights() if config.reads_weights else found.path
            plan.launches.append(plan_side_launch(found.name, own, plan.launches[0], id, task))
        downloading.close()
        yield plan


def _find_side_model(name: str, task: Task, config: EngineConfig, starts_engines: bool) -> FoundModel:
    """Raise `StartupError` unless this model can go beside MODEL, for `task`. Neither's weights are downloaded."""
    if not starts_engines or read_model_config(find_model(config.model, False, config.revision).path).task == task:
        flag, kind = SIDE_MODELS[task]
        raise StartupError(f"{flag} must be {kind}, beside a MODEL of another kind that is started here")
    return find_side_model(name, task, config)


def _refuse_engine_flags(config: EngineConfig, cluster: str | None) -> None:
    """Raise `StartupError` if a server that starts no engine was given a flag that only such an engine would use."""
    defaults = EngineConfig(model=config.model)
    given = ["cluster"] if cluster else []
    given += [name for name in config.__struct_fields__ if getattr(config, name) != getattr(defaults, name)]
    for name in given:
        if name not in _FLAGS_OF_BOTH:
            raise StartupError(
                f"--{name.replace('_', '-')} is for engines that are started here, and --attach alone starts none; "
                "give it to `ekiden engine`, or add --engines"
            )


def _read_attachment(text: str) -> tuple[Role, str]:
    """The role and the address in one value of `--attach`."""
    for role in get_args(Role):
        if text.startswith(f"{role}="):
            return role, text.partition("=")[2]
    return "both", text


async def serve_engines(
    plan: Plan, config: FrontendConfig, listener: socket.socket, on_ready: Callable[[str], None] | None = None
) -> None:
    """Serve HTTP over the plan's engines."""
    async with run_engines(plan, config) as running:
        await running.worker.serve(
            listener, running.fleets, running.keys, running.keep_all(), on_ready, running.attached, plan.updates
        )


@contextlib.asynccontextmanager
async def run_engines(plan: Plan, config: FrontendConfig) -> AsyncIterator[RunningEngines]:
    """Start the plan's engines, and connect to them and to those that it attaches. At the end, stop the former."""
    start_s = time.monotonic()
    topology = plan.topology
    keys = load_keyring(runtime_folder(), plan.config.cluster_key)
    key = keys.get("cluster")
    num_started = len(topology.roles) - len(plan.addresses)
    for address in plan.addresses:
        check_address(address, key)
    async with start_children(plan.start, plan.launches) as children, contextlib.AsyncExitStack() as stack:
        clients: list[EngineConnection] = []

        @stack.callback
        def close_clients() -> None:
            for client in clients:
                client.close()

        if plan.launches:
            files = read_served_tokenizer(plan.config, Path(plan.launches[0].folder))
            worker = make_worker(config, plan.config, files)
        for child in children[:num_started]:
            clients.append(await connect(child, key))
        await agree_on_fallbacks(children, clients, plan.launches, plan.start, key)
        for address in plan.addresses:
            logger.info("Waiting for the engine at %s", address)
            clients.append(await EngineConnection.connect(address, _ATTACH_TIMEOUT_S, key))
        if not plan.launches:  # The model is then whichever the engines have.
            if plan.config.model not in (DEFAULT_MODEL, clients[0].info.model):
                logger.warning("The engines have %r, and that is what is served", clients[0].info.model)
            engine = replace(plan.config, model=clients[0].info.model)
            files = override_tokenizer(plan.config, await clients[0].tokenizer_files())
            worker = make_worker(config, engine, files)
        for child, launch in zip(children[num_started:], plan.launches[num_started:], strict=True):
            worker.read_side_tokenizer(launch.config.model, read_tokenizer_files(Path(launch.folder)))
            clients.append(await connect(child, key))

        start_timeout_s = time_allowed_to_replace(time.monotonic() - start_s)
        ids, count = itertools.count(), len(topology.roles)
        fleets = [topology.fleet(clients[:count], 2 * start_timeout_s, ids, has_text=worker.tokenizer is not None)]
        fleets += [Topology(["both"], Router).fleet([client], 2 * start_timeout_s, ids) for client in clients[count:]]
        check_has_flags(fleets[0].info, plan.config.enable_weight_updates, plan.config.enable_lora)
        if plan.config.enable_weight_updates and fleets[0].info.embedding_size:
            raise StartupError("--enable-weight-updates is for models that generate, and this one does not")
        if not fleets[0].info.embedding_size:  # Attached engines are left alone, since a probe ends with a reset.
            await probe_links(clients[:num_started], topology.roles)
        members = [(member, fleet) for fleet in fleets for member in fleet.members]
        own = members[:num_started] + members[count:]

        async def keep(place: int, member: Member, fleet: Fleet) -> None:
            launch = plan.launches[place].to_replace(member.client.info)
            source = OwnProcess(
                children, place, lambda: plan.start(launch), lambda child: connect(child, key), start_timeout_s
            )
            await supervise(member, fleet, source, config.stall_timeout)

        async def keep_all() -> None:
            await run_together(asyncio.Event().wait(), *(keep(place, *each) for place, each in enumerate(own)))

        attached = list(zip(list(fleets[0].members)[num_started:], plan.addresses, strict=True))
        yield RunningEngines(worker, fleets, keys, attached, keep_all)
