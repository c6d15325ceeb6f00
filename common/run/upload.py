"""--push_to_hub. The export is complete on disk before any of this happens, so a failure loses nothing."""

from contextlib import suppress
from pathlib import Path

from common.config import RunConfig
from common.errors import RunError, UsageError, first_line
from common.logs import say
from common.ranks import on_main


def check_upload(cfg: RunConfig) -> None:
    if repo := cfg.push_to_hub:
        on_main(lambda: _check(repo))


def upload(cfg: RunConfig, run: Path) -> None:
    if repo := cfg.push_to_hub:
        on_main(lambda: _upload(run, repo, cfg.public))


def _check(repo: str) -> None:
    """What can be known before training, without the network."""
    from huggingface_hub import constants, get_token
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(repo)
    except ValueError:
        raise UsageError(f"--push_to_hub {repo} is no name for a repository. Write it like owner/name.") from None
    if constants.HF_HUB_OFFLINE:
        raise UsageError("--push_to_hub cannot work with HF_HUB_OFFLINE set. Upload the finished run from elsewhere.")
    if not get_token():
        say("warning: --push_to_hub will need a token. Run `hf auth login`, or set HF_TOKEN.")


def _upload(run: Path, repo: str, public: bool) -> None:
    from huggingface_hub import HfApi
    from huggingface_hub.errors import HfHubHTTPError

    api, private = HfApi(), None
    again = f"The model is intact in {run / 'model'}. To try again: --output_dir {run} --push_to_hub {repo}"
    try:
        repo = api.create_repo(repo, private=not public, exist_ok=True).repo_id
        with suppress(HfHubHTTPError):
            private = api.model_info(repo).private
        if private is False and not public:
            raise ValueError("it exists and is public, which needs --public")
        api.upload_folder(repo_id=repo, folder_path=run / "model", ignore_patterns=[".*", "*/.*"])
    except (Exception, KeyboardInterrupt) as error:
        raise RunError(f"could not upload to {repo}: {first_line(error).rstrip('.')}. {again}") from None
    say(f"uploaded the model to {api.endpoint}/{repo} ({'public' if public and not private else 'private'})")
