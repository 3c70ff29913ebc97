"""The checks that a reply must pass: file gates, users' validators and the critic."""
