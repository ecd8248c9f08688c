// Package faults checks Ration's guarantees on real processes while it injects faults.
// docs/faults.md says what is injected and what is checked. The tests need Linux.
package faults
