"""From raw footage to a manifest of clips, for `kinoloom curate`."""
