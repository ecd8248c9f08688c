// Command protoc-gen-openapi is a protoc plugin that writes the OpenAPI 3.0 document of the
// HTTP API, with the comments of the .proto files as descriptions.
//
// General-purpose generators need google.api.http annotations, and cannot derive the x-quota
// headers, the status codes of a denial, or the line format of a stream.
package main

import (
	"cmp"
	"encoding/json"
	"regexp"
	"slices"
	"strings"

	"google.golang.org/protobuf/compiler/protogen"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/pluginpb"
)

// These types are the subset of OpenAPI 3.0 that the document uses.
type (
	document struct {
		OpenAPI    string                `json:"openapi"`
		Info       map[string]string     `json:"info"`
		Tags       []tag                 `json:"tags"`
		Security   []map[string][]string `json:"security"`
		Paths      map[string]pathItem   `json:"paths"`
		Components components            `json:"components"`
	}
	tag struct {
		Name        protoreflect.Name `json:"name"`
		Description string            `json:"description"`
	}
	pathItem struct {
		Post operation `json:"post"`
	}
	operation struct {
		ID          protoreflect.Name   `json:"operationId"`
		Tags        []protoreflect.Name `json:"tags"`
		Description string              `json:"description"`
		Request     body                `json:"requestBody"`
		Responses   map[string]body     `json:"responses"`
	}
	body struct {
		Description string                  `json:"description,omitempty"`
		Headers     map[string]schemaHolder `json:"headers,omitempty"`
		Content     map[string]schemaHolder `json:"content"`
	}
	// schemaHolder is a header or a media type.
	schemaHolder struct {
		Description string  `json:"description,omitempty"`
		Schema      *schema `json:"schema"`
	}
	components struct {
		Schemas         schemas                      `json:"schemas"`
		SecuritySchemes map[string]map[string]string `json:"securitySchemes"`
	}
)

func main() {
	protogen.Options{}.Run(func(plugin *protogen.Plugin) error {
		plugin.SupportedFeatures = uint64(pluginpb.CodeGeneratorResponse_FEATURE_PROTO3_OPTIONAL)
		doc := document{
			OpenAPI:  "3.0.3",
			Info:     map[string]string{"title": "Ration", "version": "v1"},
			Security: []map[string][]string{{"key": {}}},
			Paths:    map[string]pathItem{},
			Components: components{
				Schemas:         schemas{errorName: errorSchema},
				SecuritySchemes: map[string]map[string]string{"key": {"type": "http", "scheme": "bearer"}},
			},
		}
		for _, file := range plugin.Files {
			for _, service := range file.Services {
				doc.addService(service)
			}
		}
		slices.SortFunc(doc.Tags, func(a, b tag) int { return cmp.Compare(a.Name, b.Name) })
		encoder := json.NewEncoder(plugin.NewGeneratedFile("openapi.json", ""))
		encoder.SetIndent("", "  ")
		return encoder.Encode(doc)
	})
}

// addService adds each RPC of service that takes a single request.
func (doc *document) addService(service *protogen.Service) {
	doc.Tags = append(doc.Tags, tag{service.Desc.Name(), getComment(service.Desc)})
	isAdmin := service.Desc.Name() != "QuotaService"
	for _, method := range service.Methods {
		if m := method.Desc; !m.IsStreamingClient() {
			doc.Paths[getPath(string(m.Name()), isAdmin)] = pathItem{doc.Components.Schemas.newOperation(m, isAdmin)}
		}
	}
}

var wordBoundary = regexp.MustCompile(`([a-z0-9])([A-Z])`)

// getPath must agree with getPath in server/internal/httpapi, which e2e/openapi checks.
func getPath(method string, isAdmin bool) string {
	path := "/v1/" + strings.TrimPrefix(method, "Get")
	if isAdmin {
		path = "/v1/admin/" + method
	}
	return strings.ToLower(wordBoundary.ReplaceAllString(path, "${1}_$2"))
}

func (all schemas) newOperation(method protoreflect.MethodDescriptor, isAdmin bool) operation {
	response, failure := all.addMessage(method.Output()), newRef(errorName)
	success := body{Description: getComment(method.Output()), Content: newJSONContent(response)}
	responses := map[string]body{"default": {Description: "An error.", Content: newJSONContent(failure)}}
	switch {
	case method.IsStreamingServer():
		success.Description = "One JSON object per line: each has a result, but a failure ends them with an error."
		success.Content = map[string]schemaHolder{"application/x-ndjson": {Schema: newObject(schemas{"result": response, "error": failure})}}
	case !isAdmin:
		success.Headers = quotaHeaders
		if method.Output().Fields().ByName("denial") != nil {
			either := newJSONContent(&schema{AnyOf: []*schema{response, failure}})
			responses["429"] = body{"Denied; or, without x-quota-reason, the error that the queue is full.", quotaHeaders, either}
			responses["503"] = body{"Denied by a pause; or, without x-quota-reason, the error that Postgres is unreachable.", quotaHeaders, either}
		}
	}
	responses["200"] = success
	return operation{
		ID: method.Name(), Tags: []protoreflect.Name{method.Parent().Name()}, Description: getComment(method),
		Request: body{Content: newJSONContent(all.addMessage(method.Input()))}, Responses: responses,
	}
}

func newJSONContent(s *schema) map[string]schemaHolder {
	return map[string]schemaHolder{"application/json": {Schema: s}}
}

var quotaHeaders = map[string]schemaHolder{
	"x-quota-limit":        {"The maximum of the visible quota that is closest to exhaustion; usd is in dollars.", &schema{Type: "number"}},
	"x-quota-used":         {"What is used or reserved of it.", &schema{Type: "number"}},
	"x-quota-remaining":    {"What is left of it.", &schema{Type: "number"}},
	"x-quota-unit":         {"Its unit.", &schema{Type: "string"}},
	"x-quota-window":       {"Its window, in the policy's words.", &schema{Type: "string"}},
	"x-quota-reset":        {"Seconds until its capacity is restored.", &schema{Type: "integer"}},
	"x-quota-display-name": {"Its display_name, percent-encoded.", &schema{Type: "string"}},
	"x-quota-credit":       {"The part of x-quota-remaining that is credit.", &schema{Type: "number"}},
	"x-quota-reason":       {"On a denial: its reason, such as rate_limited.", &schema{Type: "string"}},
	"retry-after":          {"On a denial where waiting can help: seconds to wait.", &schema{Type: "integer"}},
	"x-should-retry":       {"On a denial: false, if the wait is absent or over a minute.", &schema{Type: "boolean"}},
}

func getComment(d protoreflect.Descriptor) string {
	text := d.ParentFile().SourceLocations().ByDescriptor(d).LeadingComments
	return strings.TrimSpace(strings.ReplaceAll(text, "\n ", "\n"))
}
