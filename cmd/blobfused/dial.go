package main

import (
	"context"

	"blobfused/internal/config"
	"blobfused/internal/control"
)

// dial reaches the supervisor that the environment chooses, even while its
// settings file is broken. It starts none.
func dial(ctx context.Context) (*control.Client, error) {
	s, err := config.LocateSupervisor()
	if err != nil {
		return nil, err
	}
	return control.Dial(ctx, s)
}

func supervisorStatus(ctx context.Context) (control.Status, error) {
	client, err := dial(ctx)
	if err != nil {
		return control.Status{}, err
	}
	return client.Status(ctx)
}
