from kinoloom.families.common.hub import HubError, is_hub_id, repository

__all__ = ["HubError", "is_hub_id", "repository"]
