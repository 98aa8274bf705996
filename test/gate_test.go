package test

import (
	"testing"
	"time"

	"blobfused/internal/testbed"
)

func holdAt(m *Mount, rule testbed.Rule, reply bool) *testbed.Gate {
	gate := testbed.NewGate()
	m.t.Cleanup(gate.Open)
	if rule.Do = gate.Hold; reply {
		rule.Do = gate.HoldReply
	}
	m.Proxy.Inject(rule)
	return gate
}

func awaitGate(t *testing.T, g *testbed.Gate) {
	t.Helper()
	select {
	case <-g.Arrived():
	case <-time.After(patience):
		t.Fatal("the request never came")
	}
}
